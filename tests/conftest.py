import gc
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from rollout_transports.auth import is_secret
from tests.support import forks, machines
from tests.support.history import APP
from tests.support.processes import Server

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl would report each trainer that a test builds

# A hosted env says which secrets it was not given, and the developer's own are no part of a test.
for name in [name for name, value in os.environ.items() if is_secret(name, value)]:
    del os.environ[name]

# Without cached bytecode, each of some hundred processes would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

collect_ignore = ["heavy"]  # unless it is named

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start every Python process anew")


def _names_heavy_tests(config):
    paths = ((config.invocation_params.dir / each).resolve() for each in config.args)
    return any(path.is_relative_to(Path(__file__).resolve().with_name("heavy")) for path in paths)


def pytest_xdist_auto_num_workers(config):
    """More workers than cores, since tests often wait. None for heavy tests or a single file."""
    if _names_heavy_tests(config) or (len(config.args) == 1 and ".py" in config.args[0]):
        return 0
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(2 * cores + 1, 8)


def pytest_configure(config):
    wanted = sys.platform == "linux" and not (config.option.no_forks or _names_heavy_tests(config))
    if wanted and not forks.available():  # workers share those of the main process
        stack = ExitStack()
        stack.enter_context(forks.parents())
        config.add_cleanup(stack.close)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end, so the collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def openenv_url():
    """A real openenv server with the history env, one to a worker. See its module for the paths."""
    with Server(APP) as server:
        yield server.url


@pytest.fixture(params=machines.SETTINGS)
def setting(request):
    """Runs the test three times: as it is, as a plain user, and with namespaces denied."""
    return request.param


@pytest.fixture
def open_path():
    """A temporary folder that a plain user can reach, which a `tmp_path` is not."""
    with tempfile.TemporaryDirectory(prefix="rollout-test-") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder).resolve()
