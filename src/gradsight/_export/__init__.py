"""A run in other formats.

`layer_table` is what `show` prints, by way of `folded_table`, `outline`, `terminal`, `time_plot`
and `text`. `tensorboard` and `csv` each write one format.
"""
