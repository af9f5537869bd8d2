"""Runs and sweeps.

`planning` turns options into `specs`, `resume` checks them against the run directory, and the
`driver` plays the episodes that are missing. `rescoring` and `replaying` work on stored episodes.
"""
