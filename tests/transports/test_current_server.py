import pytest

from tests.support.basic_suite import BasicSuite


class TestOpenEnv010(BasicSuite):
    @pytest.fixture
    def url(self, openenv_url):
        return openenv_url
