"""The run directory: `format` describes it, `reader` reads it and `writer` writes it."""
