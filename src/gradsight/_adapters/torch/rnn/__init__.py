"""The states of a recurrent module through time. Read `side_pass`, then its `cells`."""
