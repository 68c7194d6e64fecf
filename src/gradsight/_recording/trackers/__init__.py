"""Logs into the run that the program has open in W&B or MLflow.

`sink` makes rows of the steps, with the `curves` by block, and hands them to a `TrackedRun`. Each
tracker's module finds its open run, and is imported only when it is asked for.
"""
