"""A run on disk, which docs/format.md describes.

Read in this order:

1. `layout`, `description` and `rows`: what is stored. `attempts` numbers a job's attempts.
2. `merging` joins files, and writes their `rollups`. `latest_neurons` completes thinned rows.
3. `reader` finds the rows in view, through `parquet`, `remote` and `salvage`. It merges the
   `ranks`, with `pooling` and `model_parallel`.
4. `run` gives users their tables, with `shaping` and `measures`.
5. `incidents`, with their `snapshots` and the `course` of the scalars around them.
6. For the layer table and the viewer: `layers`, and an `overview` of the `sizes`.
"""
