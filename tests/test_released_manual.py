"""The examples of the released manual still run, apart from the breaks that the changelog lists."""

import pytest

from tests.support.doc_pages import run_examples, served
from tests.support.processes import ROOT
from tests.support.released_manual import BREAKS, RELEASED, examples_to_run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLES = examples_to_run(heavy=False)


@pytest.fixture(scope="module")
def url():
    with served("guess") as url:
        yield url


@pytest.mark.parametrize("page", EXAMPLES)
def test_released_examples_run(page, tmp_path, url):
    run_examples(EXAMPLES[page], tmp_path, url)


def test_the_changelog_lists_each_break_that_an_example_is_upgraded_for():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [old for old, _, _ in BREAKS if old not in RELEASED] == []
    assert [words for _, _, words in BREAKS if words not in changelog] == []
