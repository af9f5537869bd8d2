"""Runs and sweeps.

`planning` turns a sweep's tables into `specs`, and the `driver` plays what the run directory lacks.
`format` describes that directory, for its `reader` and `writer`.
"""
