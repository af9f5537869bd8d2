import pytest

from tests.support.venvs import run_suite


@pytest.mark.timeout(1800)
def test_the_bridge_in_a_venv_with_tinker(openenv_url):
    run_suite("tinker", openenv_url)
