"""A recorded run, as statistics.

Begin with `history`, which a rule is given. `progress` says how the loss went, and `wiring` how the
layers are joined. Each of the others serves a pair of rules.
"""
