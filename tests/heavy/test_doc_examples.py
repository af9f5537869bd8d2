import pytest

from tests.support.doc_pages import pages, run_examples, served


@pytest.mark.parametrize("page", pages(heavy=True), ids=lambda page: page.stem)
def test_examples_that_need_extras_run(page, tmp_path):
    with served("guess") as url:
        assert run_examples(page, tmp_path, url, heavy=True)
