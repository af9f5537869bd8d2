import pytest

from tests.support import released_manual
from tests.support.doc_pages import examples_by_page, run_examples, served

EXAMPLES = examples_by_page(heavy=True) | {
    f"released-{page}": examples
    for page, examples in released_manual.examples_to_run(heavy=True).items()
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_that_need_extras_run(page, tmp_path):
    with served("guess") as url:
        run_examples(EXAMPLES[page], tmp_path, url)
