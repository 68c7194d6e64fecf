"""A run on disk: docs/format.md describes it."""
