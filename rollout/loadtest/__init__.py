"""Load tests. They use the transports directly: a pool's queue and retries would hide the answer.

A `LoadPlan` names the levels, `generator.measure` turns each `Level` into a `Measurement`, and
`LoadTest` runs them in turn and judges them.
"""
