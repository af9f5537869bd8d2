"""The load test's page, in headless Chromium."""

import anyio
import pytest
from selenium.webdriver.support.select import Select

from rollout import Timeouts, load
from rollout.loadtest.api import LoadTest
from tests.support.browser import chromium, complaints, scrolls_sideways, visit
from tests.support.load_server import brittle, plan_for

HOSTILE = (
    "<img src=x onerror=\"document.title='owned'\"></pre><script>document.title='owned'</script>"
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def page_of(folder, server, **options):
    async def run():
        async with server as started:
            return await load(started.url, **options)

    result = anyio.run(run)
    result.write_html(folder / "load.html")
    return result, folder / "load.html"


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("search"), brittle(11, host="alpha")
    return page_of(folder, server, action={"go": 1}, find_capacity=True, duration=0.6)


def texts(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector)]


def shown_timelines(browser):
    timelines = browser.find_elements("css selector", ".timeline")
    return [index for index, each in enumerate(timelines) if each.is_displayed()]


def test_the_page_gives_the_capacity_and_every_level(browser, search):
    result, page = search
    visit(browser, page)
    assert texts(browser, "#capacity, #verdict") == ["Passed", "11"]
    assert "the server refused sessions" in texts(browser, ".notice")[0]
    refused = texts(browser, "#level-table td:nth-child(4)")
    assert refused == [f"{level.refused:,}" for level in result.levels]
    assert texts(browser, "#worker-table td:first-child") == ["alpha"]
    chart = browser.find_element("css selector", "svg[aria-label='Step latency']")
    assert len(chart.find_elements("css selector", "circle")) == 3 * len(result.levels)
    assert "capacity 11" in chart.text
    assert complaints(browser) == []


def test_the_timeline_opens_on_the_first_failure_and_follows_the_choice(browser, search):
    result, page = search
    visit(browser, page)
    assert [result.levels[index].sessions for index in shown_timelines(browser)] == [12]
    Select(browser.find_element("id", "level-choice")).select_by_visible_text("2 sessions")
    assert shown_timelines(browser) == [1]
    browser.find_element("link text", "4 sessions").click()
    assert shown_timelines(browser) == [2]


@pytest.mark.parametrize("dark", [False, True])
def test_the_page_fits_a_phone(browser, search, dark):
    visit(browser, search[1], width=375, dark=dark)
    assert not scrolls_sideways(browser)


def test_words_from_servers_and_users_stay_text(browser, tmp_path):
    server, actions = brittle(1, "error", host=HOSTILE), [{"say": HOSTILE}, {"say": "x" * 500}]
    _, page = page_of(tmp_path, server, action=actions, sessions=3, burst=True)
    visit(browser, page, width=375)
    assert browser.title != "owned"
    assert browser.find_elements("css selector", "img") == []
    assert HOSTILE in texts(browser, "#failure-table pre")[0]
    assert texts(browser, "#failure-table td:nth-child(3)") == ["4"]
    assert not scrolls_sideways(browser)
    assert complaints(browser) == []


def test_with_no_threshold_the_headline_is_the_rate_and_has_no_colour(browser, tmp_path):
    server = brittle(script=dict.fromkeys(range(1, 53), "error"))
    _, page = page_of(tmp_path, server, action={}, steps=1, sessions=62, burst=True)
    visit(browser, page)
    assert texts(browser, "#verdict:not([class])") == ["16.1%"]
    assert texts(browser, "#ungated")[0].startswith("52 of 62 episodes (83.9%) did not succeed")


def plotted(browser, chart):
    dots = browser.find_elements("css selector", f".timeline svg[aria-label='{chart}'] circle")
    return [dot.get_attribute("textContent").partition(" at ")[0] for dot in dots]


def test_the_timeline_draws_what_happened_at_its_very_end(browser, tmp_path):
    options = {"action": {}, "steps": 1, "sessions": 8, "burst": True}
    result, page = page_of(tmp_path, brittle(0, "hang"), timeouts=Timeouts(step=1), **options)
    visit(browser, page)
    timeline = result.levels[0].timeline
    rates = [float(dot[8:]) for dot in plotted(browser, "Episodes a second") if "failed" in dot]
    failed = sum(rate * moment.seconds for rate, moment in zip(rates, timeline, strict=True))
    assert failed == pytest.approx(8, abs=0.01)
    waits = plotted(browser, "Wait for a reply")
    assert {dot.partition(":")[0] for dot in waits if dot.endswith(" s")} == {"median", "slowest"}


def test_checks_are_listed_by_name(browser, tmp_path):
    server, checks = brittle(script={1: {"reward": 1.0}}), {HOSTILE: "reward>0"}
    _, page = page_of(tmp_path, server, action={}, steps=1, sessions=4, burst=True, checks=checks)
    visit(browser, page, width=375)
    assert texts(browser, "#check-table td") == [HOSTILE, "4", "3", "75.0%"]
    assert not scrolls_sideways(browser)


def test_a_test_in_which_nothing_worked_still_has_a_page(browser, tmp_path):
    _, page = page_of(tmp_path, brittle(0, 403), action={}, rate=10, duration=5)
    visit(browser, page)
    assert texts(browser, "#verdict, #failure-table td:first-child") == ["Failed", "HTTP 403"]


def test_a_test_interrupted_before_its_first_level_still_has_a_page(browser, tmp_path):
    LoadTest(plan_for("builtin:wait")).result().write_html(tmp_path / "load.html")
    visit(browser, tmp_path / "load.html")
    assert texts(browser, "#verdict") == ["Interrupted"]
    assert complaints(browser) == []
