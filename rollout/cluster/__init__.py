"""Spreads episodes and load tests over Ray actors. Ray is imported only when a cluster opens.

`connection` starts or joins Ray, a `Worker` runs in each actor, and `Actors` is the driver's side
of them. `runners` and `loads` each divide one kind of work into `shares`.
"""
