import json
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest
from selenium.webdriver.support.select import Select

from rollout import report
from tests.support.browser import chromium, complaints, scrolls_sideways, visit
from tests.support.processes import wait_until
from tests.support.run_folders import row, rows_of, varied_run, write_run
from tests.support.viewer import chat_run, viewing

VIEWS = [(400, False), (400, True), (1280, False), (1280, True)]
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
    figures = [float(it) for each in find(browser, ".figure") for it in each.text.split(" to ")]
    assert {cell.ok for cell in result.cells} == {True, False}
    means = [it for cell in result.cells for it in ([cell.mean] if cell.ok else cell.mean_range)]
    assert figures == pytest.approx(means + [p.difference for p in result.comparisons], abs=0.0005)
    dots = [each.value_of_css_property("display") != "none" for each in find(browser, "circle")]
    assert dots == [cell.ok for cell in result.cells] + [True] * len(result.comparisons)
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
    assert (matches.text, len(find(browser, ".episode"))) == ("1,431 episodes", 20)
    find(browser, "#more")[0].click()
    assert len(find(browser, ".episode")) == 40

    Select(find(browser, "#cell")[0]).select_by_visible_text("small-1b on coding")
    assert matches.text == "240 episodes"
    (result,) = map(Select, find(browser, "#result"))
    result.select_by_visible_text("forfeited")
    assert matches.text == "24 episodes"
    assert "Last turn, which was not played\nmodel\nFifty, I think." in open_first(browser)

    result.select_by_index(0)
    find(browser, "#q")[0].send_keys("HALVE it")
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
    find(browser, "#q")[0].send_keys("[31m")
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


@pytest.fixture(params=["static", "live"])
def open_page(request, browser):
    """Opens a directory's page in one of its two forms."""
    with ExitStack() as stack:

        def open_page(folder, **view):
            if request.param == "static":
                return show(browser, folder, **view)
            visit(browser, stack.enter_context(viewing(folder)), **view)
            wait_until(lambda: find(browser, ".episode"))

        yield open_page
        browser.get("about:blank")
    assert complaints(browser) == []


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
    return browser.execute_script(script, selector)


def click(browser, selector, place=0):
    browser.execute_script(
        "document.querySelectorAll(arguments[0])[arguments[1]].click()", selector, place
    )


def view_of(browser):
    values = "return ['cell', 'result', 'q'].map((id) => document.getElementById(id).value)"
    opened = texts(browser, ".episode[open] .transcript > p")
    return browser.execute_script(values), texts(browser, "#matches"), opened


@pytest.mark.parametrize(("width", "dark"), VIEWS)
def test_the_address_holds_the_view_through_a_reload_and_back(
    browser, open_page, tmp_path, width, dark
):
    open_page(varied_run(tmp_path), width=width, dark=dark)
    whole = view_of(browser)
    Select(find(browser, "#result")[0]).select_by_visible_text("forfeited")
    wait_until(lambda: texts(browser, "#matches") == ["54 episodes"])
    filtered = view_of(browser)
    click(browser, "#more")
    wait_until(lambda: len(find(browser, ".episode")) == 40)
    click(browser, ".episode > summary", 30)
    wait_until(lambda: view_of(browser)[2])
    opened = view_of(browser)
    browser.refresh()
    wait_until(lambda: view_of(browser) == opened)
    assert not scrolls_sideways(browser)
    for earlier in filtered, whole:
        browser.back()
        wait_until(lambda earlier=earlier: view_of(browser) == earlier)


@pytest.mark.parametrize(
    ("words", "found", "mark"),
    [
        ("seed 1", 24, 'seed": 1'),
        ('"guess": 50', None, "guess: 50"),
        ("truncated", 54, "truncated"),
    ],
)
def test_a_search_finds_and_marks(browser, open_page, tmp_path, words, found, mark):
    open_page(varied_run(tmp_path))
    browser.get(f"{browser.current_url}?{urlencode({'q': words})}")
    wait_until(lambda: len(find(browser, ".episode")) == 20)
    while found and find(browser, "#more")[0].is_displayed():
        before = len(find(browser, ".episode"))
        click(browser, "#more")
        wait_until(lambda before=before: len(find(browser, ".episode")) > before)
    assert not found or texts(browser, "#matches") == [f"{found} episodes"]
    click(browser, ".episode > summary")
    wait_until(lambda: mark in texts(browser, ".transcript mark"))


@pytest.mark.parametrize(("width", "dark"), VIEWS)
def test_one_click_shows_where_two_checkpoints_disagree(browser, open_page, tmp_path, width, dark):
    names = {n: {"policy": f"some-lab/Qwen2.5-7B-Instruct-grpo-checkpoint-{n}000"} for n in "12"}
    rows = rows_of("1", [[1], [0], [1], [0]]) + rows_of("2", [[1], [1], [1], [0.5]])
    open_page(write_run(tmp_path, rows, **names), width=width, dark=dark)
    assert texts(browser, "#cell option")[1:] == ["…checkpoint-2000", "…checkpoint-1000"]
    cut = (
        "return [...document.querySelectorAll('.name')].some((e) => e.scrollWidth > e.clientWidth)"
    )
    assert not browser.execute_script(cut)
    click(browser, ".disagree")
    wait_until(lambda: texts(browser, "#matches") == ["2 tasks"])
    assert texts(browser, ".episode > summary .number") == ["1 vs 0", "0.5 vs 0"]
    click(browser, ".episode > summary")
    wait_until(lambda: len(find(browser, ".sides .transcript")) == 2)
    left, right = (each.rect for each in find(browser, ".sides > div"))
    assert (left["y"] == right["y"]) == (width > 1000)
    assert not scrolls_sideways(browser)


def test_a_chat_shows_its_image_and_folds_its_reasoning(browser, open_page, tmp_path):
    open_page(chat_run(tmp_path))
    click(browser, ".episode > summary")
    width = "return document.querySelector('.part img')?.naturalWidth"
    wait_until(lambda: browser.execute_script(width) == 96)
    assert "<b>blue</b>" not in texts(browser, ".transcript")[0]
    click(browser, ".reasoning summary")
    assert "It may be <b>blue</b>." in texts(browser, ".transcript")[0]


def test_a_live_page_shows_new_episodes_and_keeps_the_open_one(browser, tmp_path):
    with viewing(write_run(tmp_path, rows_of("a", [[1]]))) as url:
        visit(browser, url)
        wait_until(lambda: find(browser, ".episode"))
        click(browser, ".episode > summary")
        wait_until(lambda: view_of(browser)[2])
        with (tmp_path / "episodes.jsonl").open("a") as file:
            print(json.dumps(row("a", 1, 0, None, error=MARKUP)), file=file)
        wait_until(lambda: texts(browser, ".cause pre") == [MARKUP])
        wait_until(lambda: texts(browser, ".episode .badge") == ["lost", "success"])
        assert view_of(browser)[2][0].startswith("a:0.0")
        assert (find(browser, "img"), complaints(browser)) == ([], [])
    wait_until(lambda: "has stopped" in texts(browser, "#trouble")[0])
    browser.get("about:blank")
    complaints(browser)


def test_the_viewer_shows_files_as_text_and_downloads_them_whole(browser, tmp_path):
    entries = [
        {"name": f"{MARKUP}/page.html", "kind": "file", "size": len(MARKUP), "text": MARKUP},
        {"name": "tmp/data.bin", "kind": "file", "size": 3, "base64": "/wBB"},
        {"name": "model.pt", "kind": "file", "size": 10**9, "left_out": "it is too large"},
        {"name": "old.txt", "kind": "deleted"},
    ]
    files = {"entries": entries, "incomplete": "there was no room"}
    downloads = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", downloads)
    with viewing(write_run(tmp_path / "run", [row("a", 0, 0, 1.0, files=files)])) as url:
        visit(browser, url, width=400)
        wait_until(lambda: find(browser, ".episode"))
        text = open_first(browser)
        for words in MARKUP, "there was no room", "it is too large", "old.txtdeleted":
            assert words in text
        for each in find(browser, ".file summary"):
            each.click()
        wait_until(lambda: len(find(browser, ".file a")) == 2)
        assert [each.text for each in find(browser, ".file pre")] == [MARKUP, "\ufffd\\u0000A"]
        for each in find(browser, ".file a"):
            each.click()
        wait_until(lambda: (tmp_path / "page.html").exists() and (tmp_path / "data.bin").exists())
        assert (tmp_path / "page.html").read_text() == MARKUP
        assert (tmp_path / "data.bin").read_bytes() == b"\xff\0A"
        assert not (find(browser, ".file img") or scrolls_sideways(browser) or complaints(browser))
        browser.get("about:blank")
