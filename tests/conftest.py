import os

import pytest
from hypothesis import settings

from tests.support.history import APP
from tests.support.processes import Server

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl would report each trainer that a test builds

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def openenv_url():
    """A real openenv server with the history env. See its module for the path prefixes."""
    with Server(APP) as server:
        yield server.url
