"""The pool, which leases env sessions to callers and recovers them when a link drops.

`EnvSettings` describe a `Pool`, which leases `Session`s. `LeaseQueue` orders the callers, and
`SlotSupply` keeps links to each `Server` ready for them. A request runs through a `Channel`; if its
link drops, `Recovery` rebuilds the episode from the `Journal`.
"""
