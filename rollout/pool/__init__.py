"""Sessions and the pool.

`EnvSettings` describe a `Pool`, which leases `Session`s. `LeaseQueue` orders the callers, and
`SlotSupply` keeps links to each `Host` ready for them. A request runs through `requests` and
`Channel`; if its link drops, `Recovery` rebuilds the episode from the `Journal`.
"""
