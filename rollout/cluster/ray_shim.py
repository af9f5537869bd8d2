"""All uses of Ray's private names, for which it has no options. Each raises if its name moves."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from rollout_transports.events import log


@contextmanager
def on_loopback() -> Iterator[None]:
    """Make Ray use 127.0.0.1 as its address, and start nothing that connects to the outside.

    Ray has no options for these. It finds its address by connecting towards a public one, even
    when told to use 127.0.0.1. And its API server, which runs with the dashboard and usage
    reporting both off, still asks the clouds' metadata addresses where it is.
    """
    inherited = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ[name] for name in inherited if name in os.environ}
    # If a later Ray renames either, `patch` raises rather than let it call out.
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        os.environ.update(inherited)
        try:
            yield
        finally:
            for name in inherited:
                del os.environ[name]
            os.environ.update(before)


def local_node() -> dict[str, Any]:
    """Return options for a node. Saying that it has no TPU stops a query to a metadata address."""
    return {"include_dashboard": False, "resources": {"TPU": 0}}


def local_instance() -> dict[str, Any]:
    """Return options for a local Ray. Under `uv run`, its hook would copy the current folder."""
    return {**local_node(), "_skip_env_hook": True}


def prefer_node(ray: Any, node: str) -> Any:
    """Return a strategy that places an actor on `node`, or on another if that is full or gone."""
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    return strategy(node, soft=True, _spill_on_unavailable=True)


def quiet_stdout() -> AbstractContextManager[Any]:
    """Keep what Ray and its workers print off stdout, which is for our results."""
    return patch("ray._private.worker.print_worker_logs", _print_logs)


def _print_logs(batch: dict[str, Any], *_: object) -> None:
    """Log Ray's own notices, and print the workers' lines on stderr."""
    for line in batch["lines"]:
        if batch.get("pid") in ("raylet", "autoscaler"):
            log().info("ray", says=line)
        else:
            print(line, file=sys.stderr)
