"""Sessions and the pool.

`Pool` lends `Session`s. `LeaseQueue` keeps the queue, and `SlotSupply` keeps it supplied with links to
each `Host`. A request runs through `batch` and `Channel`; if its link drops, `Recovery` rebuilds
the episode from the `Journal`.
"""
