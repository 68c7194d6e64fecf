"""Where a run's rows go.

Read `sink`, which is the queue, then `parquet` with its `neuron_budget`. `tensorboard` writes event
files, `upload` copies a folder to a bucket, and `live` diagnoses the run while it is written.
"""
