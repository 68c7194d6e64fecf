"""A recorded run, as statistics.

Begin with `history`, which a rule is given. `task` says what the loss can tell, `progress` how it
went, and `wiring` how the layers are joined. `motion` measures the updates, `propagation` the
gradient on its way back, and `neurons` those that are stuck.
"""
