import re

import pytest

from tests.support.doc_pages import PAGES, pages, run_examples, served


@pytest.fixture(scope="module")
def url():
    with served("guess") as url:
        yield url


@pytest.mark.parametrize("page", pages(heavy=False), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, url):
    assert run_examples(page, tmp_path, url, heavy=False)


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert broken == []
