"""The user's secret variables, and an env that runs on the user's machine."""

import re
import sys

import pytest

import rollout
from rollout import Command, Local, Pool
from tests.support import by_hand, hosted_envs, runs
from tests.support.hosts import ENVS, hosting

pytestmark = pytest.mark.filterwarnings("ignore:the env is not given")

SHELL = f"{ENVS}:Shell"
VARIABLES = {"JUDGE_API_KEY": "sk-judge-123", "OTHER_TOKEN": "other-456", "MAX_TOKENS": "789"}
ASKING = """
import os

def key():
    try:
        return os.getenv("JUDGE_API_KEY")
    except Exception:
        return None

{at_import}

class Env:
    def __init__(self):
        {built}

    def reset(self):
        return {{}}

    def step(self, action):
        return {{}}, 1.0 if {paid} else 0.25, True
"""


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


async def printed(target, **options):
    async with Pool(target, size=1, **options) as pool, pool.session() as env:
        await env.reset()
        return (await env.step(await hosted_envs.print_variables(None))).observation["output"]


def asking(folder, at_import="", built="pass", paid="True"):
    (folder / "asking.py").write_text(ASKING.format(at_import=at_import, built=built, paid=paid))
    return f"local:{folder}/asking.py:Env"


def test_a_shell_env_cannot_print_a_key_into_the_run(tmp_path):
    flags = ("--policy", f"{ENVS}:print_variables", "--episodes", 1, "--out", tmp_path)
    done = runs.rollout("run", f"local:{SHELL}", *flags, env=VARIABLES)
    assert done.returncode == 0 and "JUDGE_API_KEY" in done.stderr and "--env-var" in done.stderr
    stored = "".join(each.read_text() for each in tmp_path.iterdir() if each.is_file())
    assert "MAX_TOKENS=789" in stored
    assert "JUDGE_API_KEY=" not in stored and "OTHER_TOKEN=" not in stored


@pytest.mark.parametrize("by", ["pool", "command"])
async def test_only_the_secrets_that_are_named_reach_it(by):
    named = {"OTHER_TOKEN": "other-456"}
    serve = [sys.executable, "-m", "rollout", "serve", SHELL, "--port", "{port}"]
    said = await printed(Local(SHELL, env=named) if by == "pool" else Command(serve, env=named))
    assert "OTHER_TOKEN=other-456" in said and "sk-judge" not in said
    assert "ROLLOUT_HOST_TOKEN=" not in said.replace("ROLLOUT_HOST_TOKEN=\0", "")


async def test_serve_erases_them_from_the_environment_that_it_started_with():
    flags = ("--env-var", "OTHER_TOKEN", "--token-env", "GATE")
    with hosting(SHELL, *flags, env=VARIABLES | {"GATE": "open-sesame"}) as host:
        said = await printed(rollout.Endpoint(host.url, token="open-sesame"))
    assert said.count("OTHER_TOKEN=other-456") == (2 if sys.platform == "linux" else 1)
    assert "sk-judge" not in said and "open-sesame" not in said


@pytest.mark.parametrize("where", [{"at_import": "key()"}, {"built": "key()"}, {"paid": "key()"}])
async def test_an_env_that_asks_for_one_stops_the_run_although_it_would_fall_back(tmp_path, where):
    [cell] = (await rollout.run(asking(tmp_path, **where), hosted_envs.draw, penalty=0)).cells
    assert not cell.ok and cell.mean_reward is None
    assert re.search("asks for JUDGE_API_KEY.*--env-var JUDGE_API_KEY", cell.stopped)


@pytest.mark.parametrize(("value", "mean"), [("sk-judge-123", 1), ("", 0.25)])
async def test_it_plays_once_the_user_has_chosen(tmp_path, value, mean):
    env = Local(asking(tmp_path, paid="key()"), env={"JUDGE_API_KEY": value})
    [cell] = (await rollout.run(env, hosted_envs.draw, episodes=2)).cells
    assert (cell.mean_reward, by_hand.doubts(cell)) == (mean, {})


@pytest.mark.parametrize("own", ["", "; os.environ['JUDGE_API_KEY'] = 'from a file'"])
async def test_a_library_that_probes_for_one_is_doubted_unless_the_env_has_its_own(tmp_path, own):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "hub.py").write_text("import os\nKEY = os.environ.get('JUDGE_API_KEY')")
    env = asking(tmp_path, f"import sys; sys.path.append({str(packages)!r}); import hub{own}")
    [cell] = (await rollout.run(env, hosted_envs.draw, episodes=2)).cells
    doubt = by_hand.doubts(cell).get("withheld_secret", "")
    assert cell.mean_reward == 1 and ("hub asked for JUDGE_API_KEY" in doubt) == (not own)


@pytest.mark.parametrize(("field", "value"), [("judge", None), ("judge", ""), ("another", None)])
async def test_a_settings_class_with_a_field_for_one_is_doubted(tmp_path, field, value):
    settings = (
        "from pydantic_settings import BaseSettings\n"
        f"class Settings(BaseSettings):\n    {field}_api_key: str = ''\nSettings()"
    )
    given = {} if value is None else {"JUDGE_API_KEY": value}
    env = Local(asking(tmp_path, settings), env=given)
    [cell] = (await rollout.run(env, hosted_envs.draw, episodes=2)).cells
    doubt = by_hand.doubts(cell).get("withheld_secret", "")
    assert ("Settings has a field for JUDGE_API_KEY" in doubt) == (field == "judge" and not given)
