"""The command line: one module per command, over the shared `options` and `terminal`."""
