"""Load tests. They use the transports directly: a pool's queue and retries would hide failures.

A `LoadPlan` describes the levels of load, `generator.measure` turns each `Level` into a
`Measurement`, and `LoadTest` runs the levels in turn and judges them.
"""
