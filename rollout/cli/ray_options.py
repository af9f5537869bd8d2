"""`--ray`, for the commands that can spread their work."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..cluster import RayCluster
from .options import COUNT

_LOCAL = "local"


def ray_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `ray`, a `RayCluster` or `None`."""

    @click.option(
        "--ray",
        is_flag=False,
        flag_value=_LOCAL,
        metavar="[ADDRESS]",
        help="Spread over Ray actors: a local instance, or the cluster at ADDRESS.",
    )
    @click.option("--ray-actors", type=COUNT, metavar="N", help="How many: one for each CPU.")
    @wraps(command)
    def with_cluster(*, ray: str | None, ray_actors: int | None, **others: Any) -> None:
        if ray is None:
            if ray_actors:
                raise UsageError("--ray-actors needs --ray; add that or leave it out")
            return command(ray=None, **others)
        return command(ray=RayCluster(None if ray == _LOCAL else ray, actors=ray_actors), **others)

    return with_cluster
