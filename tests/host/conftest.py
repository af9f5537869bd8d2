import pytest

from tests.support.hosts import DICE, hosting


@pytest.fixture
def log(tmp_path, monkeypatch):
    """Where the envs note what they do. `hosting` shares it by itself."""
    (tmp_path / "log").touch()
    monkeypatch.setenv("HOSTED_LOG", str(tmp_path / "log"))
    return tmp_path / "log"


@pytest.fixture
def host(log):
    with hosting(DICE) as served:
        yield served
