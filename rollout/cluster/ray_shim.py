"""Everything that relies on Ray's private names. Each use raises if its name has moved."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from rollout_transports.events import log


@contextmanager
def on_loopback() -> Iterator[None]:
    """Within this, Ray takes 127.0.0.1 as its address and starts nothing that calls out.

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
    """Stating that there is no TPU keeps Ray from asking a metadata address about one."""
    return {"include_dashboard": False, "resources": {"TPU": 0}}


def local_instance() -> dict[str, Any]:
    """Under `uv run`, the hook would copy the current directory for the workers."""
    return {**local_node(), "_skip_env_hook": True}


def prefer_node(ray: Any, node: str) -> Any:
    """A placement on this node, or on another if it is full or gone."""
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    return strategy(node, soft=True, _spill_on_unavailable=True)


def quiet_stdout() -> AbstractContextManager[Any]:
    return patch("ray._private.worker.print_worker_logs", _show)


def _show(batch: dict[str, Any], *_: object) -> None:
    """In place of Ray's own printing, which puts its notices on stdout, among our results."""
    for line in batch["lines"]:
        if batch.get("pid") in ("raylet", "autoscaler"):
            log().info("ray", says=line)
        else:
            print(line, file=sys.stderr)
