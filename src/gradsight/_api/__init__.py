"""The public functions: each picks an adapter and calls the work below."""
