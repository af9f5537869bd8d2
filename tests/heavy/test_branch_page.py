"""The viewer's tree and curve, in a browser."""

import anyio
import pytest

import rollout
from rollout import Pool, Tree
from rollout_envs.builtin.guess import Guess
from tests.support.browser import chromium, complaints, scrolls_sideways, visit
from tests.support.processes import wait_until
from tests.support.viewer import viewing

pytestmark = pytest.mark.filterwarnings("ignore:unequal_group")


async def lapsing(episode):
    """Plays perfectly, except that sample 1 gives up from its third guess on."""
    if episode.sample == 1 and len(episode.steps) > 1:
        return {"guess": 1}
    return await Guess.policies["best"](episode)


async def record(out):
    options = {"group_size": 4, "tree": Tree([1, 2]), "out": out}
    async with (
        Pool("builtin:guess", size=4) as pool,
        rollout.collect(pool, lapsing, [{"seed": 1}], **options) as groups,
    ):
        assert len([group async for group in groups]) == 1
    return await rollout.branch(out, "best", task=0, sample=1, samples=8)


def test_a_leaf_has_its_tree_and_its_curve_beside_the_transcript(tmp_path):
    result = anyio.run(record, tmp_path)
    rollout.report(tmp_path).write_html(tmp_path / "report.html")
    with viewing(tmp_path) as url, chromium() as browser:

        def texts(selector):
            script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
            return browser.execute_script(script, selector)

        def find(selector):
            wait_until(lambda: texts(selector))
            return browser.find_element("css selector", selector)

        visit(browser, f"{url}?episode=training:0.0", width=380, dark=True)
        find(".leaf[data-episode='training:0.1']").click()
        assert result.finding in find(".curve").text
        assert texts(".leaf") == ["#01", "#10", "#21", "#31"]
        assert texts(".leaf[aria-current]") == ["#10"] and len(texts(".turn.shared")) == 2
        assert "advantage -0.5" in texts(".turn h4")[3]
        assert find(".turn.lost h4").text.startswith(f"Step {result.lost_at}")
        assert not scrolls_sideways(browser)

        visit(browser, f"{(tmp_path / 'report.html').as_uri()}?episode=training:0.1")
        curve, transcript = find(".curve").rect, find(".transcript").rect
        assert curve["x"] >= transcript["x"] + transcript["width"]
        assert len(texts(".point")) == len(result.points)
        assert complaints(browser) == []
