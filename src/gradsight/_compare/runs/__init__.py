"""Two runs, from their records alone.

`records` reads and pairs their rows, `allowances` says how far rounding may have carried each pair
apart, and `judge` finds the first that goes further.
"""
