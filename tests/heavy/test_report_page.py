import pytest
from selenium.webdriver.support.select import Select

from rollout import report
from tests.support.browser import chromium, complaints, scrolls_sideways, visit
from tests.support.run_folders import row, varied_run, write_run

MARKUP = "</script><script>document.title='ran'</script><img src=x onerror=\"alert(1)\"><!--"


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def show(browser, folder, **view):
    result = report(folder)
    result.write_html(folder / "report.html")
    visit(browser, folder / "report.html", **view)
    return result


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def open_first(browser):
    find(browser, "summary")[0].click()
    browser.implicitly_wait(30)
    text = browser.find_element("css selector", ".transcript").text
    browser.implicitly_wait(0)
    return text


@pytest.mark.parametrize(("width", "dark"), [(1280, False), (360, True)])
def test_the_page_shows_the_report_offline(browser, tmp_path, width, dark):
    result = show(browser, varied_run(tmp_path), width=width, dark=dark)
    figures = [float(each.text) for each in find(browser, ".figure")]
    expected = [c.mean for c in result.cells] + [p.difference for p in result.comparisons]
    assert figures == pytest.approx(expected, abs=0.0005)
    assert len(find(browser, ".whisker")) == 12
    assert len(find(browser, ".spreads svg[role=img]")) == 6
    assert " ".join(find(browser, ".cause")[0].text.split()).startswith(
        "30 forfeited small-1b on guess"
    )
    background = find(browser, "body")[0].value_of_css_property("background-color")
    assert background == ("rgba(14, 17, 23, 1)" if dark else "rgba(246, 247, 249, 1)")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert not scrolls_sideways(browser)
    assert complaints(browser) == []


def test_transcripts_are_filtered_and_read_step_by_step(browser, tmp_path):
    show(browser, varied_run(tmp_path))
    (matches,) = find(browser, "#matches")
    assert (matches.text, len(find(browser, "details"))) == ("1,431 episodes", 20)
    find(browser, "#more")[0].click()
    assert len(find(browser, "details")) == 40

    Select(find(browser, "#cell")[0]).select_by_visible_text("small-1b on coding")
    assert matches.text == "240 episodes"
    (result,) = map(Select, find(browser, "#result"))
    result.select_by_visible_text("forfeited")
    assert matches.text == "24 episodes"
    assert "Last turn, which made no step\nmodel\nFifty, I think." in open_first(browser)

    result.select_by_index(0)
    find(browser, "#search")[0].send_keys("HALVE it")
    assert matches.text == "216 episodes"
    text = open_first(browser)
    assert text.index("Reset") < text.index("Step 1") < text.index("guess: 50")
    assert complaints(browser) == []


def test_markup_stays_text_everywhere(browser, tmp_path):
    step = {"action": MARKUP, "observation": {MARKUP: f"{MARKUP}\x1b[31m\u202e\ud800"}}
    step["decision"] = {"info": {"text": MARKUP}}
    fields = {"steps": [step], "error": MARKUP}
    rows = [{**row(cell, 0, 0, 1.0, **fields), "task": {"x": MARKUP}} for cell in "ab"]
    rows.append(row("a", 1, 0, None, error=MARKUP))
    named = {"env": MARKUP, "policy": MARKUP, "params": {MARKUP: "w" * 200}}
    show(browser, write_run(tmp_path / "<img src=x>", rows, a=named, b=named), width=360)
    find(browser, "#search")[0].send_keys("[31m")
    browser.execute_script("document.querySelector('details').open = true")
    browser.implicitly_wait(30)
    (observation,) = find(browser, ".turn:last-of-type .observation pre")
    browser.implicitly_wait(0)
    shown = browser.execute_script("return arguments[0].textContent.toWellFormed()", observation)
    assert shown == f"{MARKUP}: {MARKUP}\\u001b[31m\\u202e\ufffd"
    assert find(browser, ".cause pre")[0].text == find(browser, "h3")[0].text == MARKUP
    assert browser.title == f"2 policies on {MARKUP} · rollout"
    assert (len(find(browser, "script")), find(browser, "img")) == (2, [])
    assert not scrolls_sideways(browser)
    assert complaints(browser) == []


def test_a_long_episode_says_what_is_left_out(browser, tmp_path):
    steps = [{"action": number, "observation": "x" * 3000} for number in range(500)]
    show(browser, write_run(tmp_path, [row("a", 0, 0, 1.0, steps=steps)]))
    text = open_first(browser)
    shown = len(find(browser, ".turn")) - 1
    assert text.index("Step 1\n") < text.index(f"{500 - shown} steps left") < text.index("Step 500")
