import pytest

from tests.support.processes import Server
from tests.support.score_envs import APP


@pytest.fixture(scope="session")
def url():
    with Server(APP) as server:
        yield server.url
