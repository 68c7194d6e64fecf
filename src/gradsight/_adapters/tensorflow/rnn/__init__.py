"""The states of recurrent layers through time.

Under a tape, `keras_calls` keeps what a call began from. `keras_loop` reads the states out of a
traced loop, and otherwise `replay` runs a `side_pass`. In a graph, `graph_states` finds the cells
(`graph_cells`) and reads their loop (`graph_loop`).
"""
