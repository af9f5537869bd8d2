"""A real Ray cluster of two nodes on loopback, in a process of its own, and policies for it."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio

from rollout import Decision
from rollout.cluster.ray_shim import local_node, on_loopback
from tests.support import history
from tests.support.processes import ROOT


@contextmanager
def two_nodes():
    """`env` is what a process needs in order to join, and `files` is all that Ray writes."""
    with tempfile.TemporaryDirectory(prefix="ray") as files:  # short, for its Unix sockets
        env = {"RAY_TMPDIR": files, "RAY_AUTH_TOKEN": secrets.token_hex()}
        with subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = next(line for line in process.stdout if line.startswith("127.0.0.1:"))
            yield SimpleNamespace(
                address=address.strip(),
                env=env,
                files=files,
                pid=process.pid,
                drop_second=partial(print, file=process.stdin, flush=True),
            )


def _serve():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        with on_loopback():
            _, second = (cluster.add_node(num_cpus=1, **local_node()) for _ in range(2))
            print(cluster.address, flush=True)
            for _ in sys.stdin:  # until the test is done, or gone
                cluster.remove_node(second, allow_graceful=False)
    finally:
        cluster.shutdown()


def _place():
    """The node and process of an actor, or `None` in any other process."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        if context.worker.mode == ray.WORKER_MODE:
            return f"{context.get_node_id()}-{os.getpid()}"
    return None


async def mortal(episode, *, notes, at=None, always=False):
    """The history policy. It notes where it runs, and kills its actor in the task `at`, once."""
    if place := _place():
        Path(notes, f"ran-{place}").touch()
        if at is not None and episode.task_index >= at and len(episode.steps) == 2:
            with suppress(FileExistsError):
                Path(notes, "killed").touch(exist_ok=always)
                os.kill(os.getpid(), signal.SIGKILL)
    return await history.policy(episode)


def places(notes):
    """The nodes and the processes in which `mortal` ran."""
    nodes, pids = zip(
        *(each.name.split("-")[1:] for each in Path(notes).glob("ran-*")), strict=True
    )
    return set(nodes), set(pids)


async def slow(episode):
    await anyio.sleep(0.02)
    return Decision(await history.policy(episode), info={"pid": os.getpid()})


if __name__ == "__main__":
    _serve()
