import re

import pytest

from rollout.episodes.doubts import KINDS
from tests.support import runs
from tests.support.doc_pages import PAGES, examples_by_page, run_examples, served
from tests.support.processes import ROOT

SLOW = ("tutorial", "gateway", "load-testing", "agents")
SLOW_MARKS = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def url():
    with served("guess") as url:
        yield url


@pytest.mark.parametrize(
    "examples",
    [
        pytest.param(examples, id=page, marks=SLOW_MARKS * (page in SLOW))
        for page, examples in examples_by_page(heavy=False).items()
    ],
)
def test_examples_run(examples, tmp_path, url):
    run_examples(examples, tmp_path, url)


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert broken == []


def test_links_name_headings_that_exist():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8")
        )
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert broken == []


def test_paths_into_the_repository_exist():
    missing = [
        f"{page.name}: {path}"
        for page in PAGES
        for path in re.findall(
            r"`((?:rollout|envs|transports|tests)/[\w/.]+)`", page.read_text(encoding="utf-8")
        )
        if not (ROOT / path).exists()
    ]
    assert missing == []


def test_every_kind_of_doubt_is_explained():
    page = (ROOT / "docs/scoring.md").read_text(encoding="utf-8")
    assert [kind for kind in KINDS if f"\n| `{kind}` |" not in page] == []


def test_the_readmes_first_command_prints_what_it_shows():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    command, shown = re.search(r"\.venv/bin/rollout (.*)\n```\s+```text\n([^`]*)", readme).groups()

    def table(text):
        unwrapped = re.sub(r" *\n +", " ", text)
        return dict(re.split(" {2,}", line.strip()) for line in unwrapped.splitlines())

    printed = table(runs.rollout(*command.split()).stdout)
    varying = ("steps per second", "reconnects", "replays")
    by_chance = {name: printed[name] for name in varying}
    printed.pop("limited by", None)  # a busy machine may take long enough to have one
    assert printed == table(shown) | by_chance and int(printed["replays"])
