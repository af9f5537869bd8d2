"""A command's output replaces the old file whole, or not at all."""

import resource

import pytest

from tests.support import runs
from tests.support.viewer import chat_run

LOAD = ["load", "builtin:guess", "--action", '{"guess": 1}', "--burst"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return chat_run(tmp_path_factory.mktemp("run"))


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


@pytest.mark.parametrize(
    "command",
    [
        ["report", ".", "--html"],
        ["report", ".", "--no-html", "--csv"],
        ["report", ".", "--no-html", "--episodes-csv"],
        ["export", ".", "--format", "chat", "--overwrite", "--out"],
        [*LOAD, "--html"],
        [*LOAD, "--csv"],
    ],
    ids=lambda command: command[0] + command[-1],
)
def test_a_write_that_fails_half_way_leaves_the_old_file(command, stored, tmp_path):
    (out := tmp_path / "out").write_text(old := "the old file\n" * 100)
    # Python would cut its own compiled files short too.
    variables = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = runs.rollout(*command, out, cwd=stored, env=variables, preexec_fn=fill_the_disk)
    assert done.returncode != 0 and "File too large" in " ".join(done.stderr.split())
    assert out.read_text() == old and list(tmp_path.iterdir()) == [out]


def test_a_link_and_a_files_mode_are_kept_and_a_pipe_is_written_to(stored, tmp_path):
    (private := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(private)
    done = runs.rollout(
        "report", stored, "--no-html", "--csv", link, "--episodes-csv", "/dev/stdout"
    )
    assert link.is_symlink() and "mean" in private.read_text()
    assert private.stat().st_mode & 0o777 == 0o600
    assert "task_index" in done.stdout
