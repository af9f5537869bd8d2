"""A load test of rollout's host, where each episode is a new process."""

import pytest

from rollout import load
from tests.support.hosts import hosting

ENV = """
import os

class Env:
    def reset(self):
        return {"pid": os.getpid()}

    def step(self, action):
        return {}, 1.0, True
"""


@pytest.mark.parametrize(
    ("flags", "reuse_sockets"), [((), False), ((), True), (("--reuse",), True)]
)
async def test_a_change_of_process_is_no_refusal_and_no_drop(tmp_path, flags, reuse_sockets):
    (tmp_path / "env.py").write_text(ENV)
    with hosting("env.py:Env", "--max-sessions", 3, *flags, cwd=tmp_path) as host:
        options = {"duration": 1, "reuse_sockets": reuse_sockets}
        fits, over = (await load(host.url, action={}, sessions=[3, 4], **options)).levels
    assert (fits.refused, fits.failed, fits.peak_sessions) == (0, 0, 3)
    assert len(fits.workers) == (3 if flags else fits.succeeded)
    assert (over.refused > 0, over.failed, over.peak_sessions) == (True, 0, 3)
