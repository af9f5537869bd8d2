import pytest

from tests.support.venvs import run_suite


@pytest.mark.timeout(1800)
def test_the_bridge_in_a_venv_with_verl(openenv_url):
    run_suite("verl", openenv_url)
