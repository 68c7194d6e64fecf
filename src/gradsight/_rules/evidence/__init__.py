"""What several rules read: `step` for one step's ops, and `run` for a run's statistics.

`spread` sums up a tensor from either, and `head` judges a model's output against its loss.
"""
