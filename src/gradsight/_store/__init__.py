"""A run on disk, which docs/format.md describes.

Read `layout`, `description` and `rows` for what is stored, and `merging` for how files are joined.
Then read `reader`, which merges the `ranks`, and `run`, which gives users their tables.
"""
