"""The three settings that hosted envs are tested in are what they claim to be."""

import os
import subprocess

from tests.support import machines, runs


def test_the_command_runs_and_can_write_its_folder(setting, open_path):
    python = machines.python(setting, open_path)
    subprocess.run([*python, "-c", "open('made', 'w').close()"], cwd=open_path, check=True)
    assert "serve" in runs.rollout("--help", python=python).stdout
    if setting == machines.PLAIN_USER and machines.has_namespaces(machines.AS_IS):
        assert (open_path / "made").stat().st_uid == (os.geteuid() or machines.USER)


def test_namespaces_are_really_denied():
    assert not machines.has_namespaces(machines.DENIED)
