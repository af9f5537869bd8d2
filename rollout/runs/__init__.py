"""The run directory: its `format`, and the `reader` and `writer` of it."""
