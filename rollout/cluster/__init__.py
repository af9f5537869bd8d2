"""Work spread over Ray actors. Ray itself is imported only when a cluster is opened.

`connection` starts or joins Ray, a `Worker` is what runs in an actor, and `Actor` is our end of it.
`runs`, `collecting` and `loads` each cut one kind of work into `shares`.
"""

from .cluster import RayCluster

__all__ = ["RayCluster"]
