"""Where a run's rows go. Read `sink`, which is the queue, then `parquet` and `tensorboard`."""
