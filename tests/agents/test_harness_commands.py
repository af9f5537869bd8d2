"""An agent that is a command gets its addresses and no secret, and all its processes end."""

import asyncio
import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rollout import Harness, UsageError
from rollout.agents.harness.command import MAX_ANSWER_BYTES, AgentCommand
from rollout.episodes.rules import is_forfeit
from tests.support.harness_play import harnessed, play
from tests.support.history import collect_all, seeds
from tests.support.model_play import PNG
from tests.support.processes import free_port, until, wait_until
from tests.support.scripted import scripted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REAL_KEY = "the-real-key-0123456789"

PLAYER = """
import json, os, sys, urllib.request

def post(url, body, **headers):
    headers["Content-Type"] = "application/json"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))

def step(action):
    call = {"id": 1, "method": "tools/call", "params": {"name": "step", "arguments": action}}
    result = post(os.environ["ROLLOUT_MCP_URL"], call)["result"]
    return result["content"][0]["text"], result["isError"]

text = sys.stdin.read()
assert step({"guess": "many"})[1]
while "is over" not in text:
    chat = {"model": os.environ["ROLLOUT_MODEL"], "messages": [{"role": "user", "content": text}]}
    key = "Bearer " + os.environ["OPENAI_API_KEY"]
    reply = post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", chat, Authorization=key)
    said = reply["choices"][0]["message"]["content"]
    text, _ = step(json.loads(said[said.index("{"):]))
assert step({"guess": 1})[1]
print(text.splitlines()[-1])
"""

# The second child leaves the session, clears its variables, and is orphaned at once.
FAMILY = """
sleep 300 & echo $! >> "$0"
(setsid env -i sleep 300 & echo $! >> "$0")
echo $$ >> "$0"
"""


def sh(script, *arguments):
    return ["sh", "-c", script, *map(str, arguments)]


def pids_in(file):
    return list(map(int, file.read_text().split())) if file.exists() else []


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("arguments", ["player.py", "-m player"])
async def test_a_command_plays_through_mcp_despite_an_http_proxy(tmp_path, monkeypatch, arguments):
    (tmp_path / "player.py").write_text(PLAYER)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    command = f"{sys.executable} -S {arguments}"
    episode, bodies = await play(command, relative_to=tmp_path, reprompts=1)
    assert (episode.outcome, episode.reward, episode.answer) == ("done", 1, "The episode is over.")
    assert len(episode.turns) == len(bodies) == len(episode.steps)


async def test_stdin_is_the_first_observation_and_its_images_are_files():
    async with scripted() as env:
        episode, _ = await play(
            sh("cat; base64 observation-1.png"),
            env=env.url,
            task={"view": PNG + "A", "goal": "naïve"},
            template="Do: {{ observation }}",
            images=True,
        )
    shown, image = episode.answer.split("\n")
    assert shown == 'Do: {"view": "[image]", "goal": "naïve"}' and is_forfeit(episode)
    assert base64.b64decode(image) == base64.b64decode(PNG + "A")


async def test_a_command_gets_no_secret_that_was_not_named(tmp_path, monkeypatch):
    secrets = {"MODEL": REAL_KEY, "NOTE": f"use {REAL_KEY}.", "ANTHROPIC_AUTH_TOKEN": "a" * 20}
    secrets |= {"GITHUB_TOKEN": "b" * 20, "OPENAI_CUSTOM_HEADERS": "X-Login: c"}
    secrets |= {"RAY_AUTH_TOKEN": "e" * 20}
    for name, value in (secrets | {"SEARCH_KEY": "d" * 20, "COLOUR": "red"}).items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match="not given ANTHROPIC_AUTH_TOKEN, GITHUB_TOKEN(?!.*RAY_)"):
        episode, _ = await play(
            sh('env > "$0"; echo "$OPENAI_API_KEY"', tmp_path / "env"),
            api_key_env="MODEL",
            agent_env="SEARCH_KEY",
        )
    given = dict(line.partition("=")[::2] for line in (tmp_path / "env").read_text().splitlines())
    assert not given.keys() & secrets.keys() and REAL_KEY not in json.dumps(given)
    assert (given["SEARCH_KEY"], given["COLOUR"], given["ROLLOUT_MODEL"]) == ("d" * 20, "red", "m")
    assert given["ANTHROPIC_API_KEY"] == given["OPENAI_API_KEY"] and episode.answer == "***"
    assert given["ANTHROPIC_BASE_URL"] + "/v1" == given["OPENAI_BASE_URL"]
    for name, said in [("NOTE", "the model's key"), ("NO_SUCH_NAME", "unset")]:
        with pytest.raises(UsageError, match=said):
            await play("true", api_key_env="MODEL", agent_env=name)


async def test_each_episode_has_an_empty_folder_that_is_then_removed():
    script = 'ls -A . "$TMPDIR" | grep notes; touch notes "$TMPDIR/notes"; pwd'
    async with harnessed(sh(script)) as (pool, harness, _):
        folders = {Path(each.answer) for each in await collect_all(pool, seeds(4), harness)}
    assert len(folders) == 4 and all(each.is_absolute() for each in folders)
    await until(lambda: not any(each.parent.exists() for each in folders))


async def test_only_words_that_are_paths_are_made_absolute(tmp_path, monkeypatch):
    (tmp_path / "test").mkdir()
    (tmp_path / "a.yaml").touch()
    monkeypatch.chdir(tmp_path)
    episode, _ = await play("echo test test/ a.yaml --config=a.yaml b.yaml org/model")
    shown = episode.answer.replace(str(tmp_path), "~")
    assert shown == "test ~/test/ ~/a.yaml --config=~/a.yaml b.yaml org/model"


async def test_paths_are_from_the_folder_in_which_the_harness_was_made(tmp_path, monkeypatch):
    (tmp_path / "note").write_text("here")
    monkeypatch.chdir(tmp_path)
    async with harnessed("cat note") as (pool, harness, _):
        monkeypatch.chdir(tmp_path.parent)
        [episode] = await collect_all(pool, seeds(1), harness)
    assert episode.answer == "here"


async def test_a_relative_python_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".:src")
    episode, _ = await play("printenv PYTHONPATH")
    assert episode.answer == f"{tmp_path}:{tmp_path}/src"


async def test_stdin_has_a_datasets_prompt_that_is_in_parts(tmp_path):
    def context(*parts):
        prompt = [{"role": "user", "content": list(parts)}]
        addresses = dict.fromkeys(("api_key", "base_url", "mcp_url", "model"), "x")
        return SimpleNamespace(prompt=prompt, text="Seen.", images=[], **addresses)

    command = AgentCommand(["cat"], tmp_path, (), ())
    assert await command(context({"type": "text", "text": "Solve it."})) == "Solve it.\n\nSeen."
    with pytest.raises(UsageError, match="only text"):
        await command(context({"type": "image_url", "image_url": {"url": PNG}}))


async def test_output_is_bounded_and_its_end_is_kept():
    episode, _ = await play(sh("yes word | head -c 5000000; echo last"))
    assert episode.answer.startswith("[over 3,951,429 bytes") and episode.answer.endswith("\nlast")
    assert len(episode.answer) < MAX_ANSWER_BYTES + 100


@pytest.mark.parametrize(("end", "said"), [("exit 3", "code 3"), ("kill -9 $$", "signal 9")])
async def test_a_crash_quotes_the_end_of_stderr_without_secrets(end, said):
    script = f'seq 100000 >&2; echo "$ROLLOUT_MCP_URL password=hunter2hunter2" >&2; {end}'
    episode, _ = await play(sh(script))
    error = str(episode.error)
    assert episode.outcome == "policy_error" and said in error and "\n100000\n" in error
    assert error.endswith("/***/mcp password=***") and len(error) < 500


async def test_a_command_that_cannot_start_stops_the_job(tmp_path):
    (script := tmp_path / "agent").write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    for command in ("no-such-program --api-key hunter2hunter2", [script]):
        with pytest.raises(UsageError, match="cannot run the agent's command"):
            await play(command)


def test_the_repr_hides_a_commands_secrets():
    harness = Harness("agent --api-key hunter2hunter2", "m", base_url="http://127.0.0.1:1/v1")
    assert "--api-key" in repr(harness) and "hunter2" not in repr(harness)


@pytest.mark.parametrize("end", ["exits", "ignores SIGTERM", "is cancelled"])
async def test_every_process_ends_with_the_episode(tmp_path, end):
    pids, go = tmp_path / "pids", tmp_path / "go"
    trap = "trap '' TERM" if end == "ignores SIGTERM" else f"trap 'touch {go}; exit' TERM"
    command = sh(trap + FAMILY + ("" if end == "exits" else "sleep 300 & wait"), pids)
    async with harnessed(command) as (pool, harness, _):
        job = asyncio.create_task(collect_all(pool, seeds(1), harness))
        await until(lambda: len(pids_in(pids)) == 3)
        if end != "exits":
            job.cancel()
        await asyncio.wait([job])
        assert not any(map(psutil.pid_exists, pids_in(pids)))
    assert go.exists() == (end == "is cancelled")


def test_every_process_ends_if_rollout_and_its_children_are_killed(tmp_path):
    command = sh(FAMILY + "wait", pids := tmp_path / "pids")
    program = (
        "import asyncio, rollout;"
        f"harness = rollout.Harness({command!r}, 'm', base_url='http://127.0.0.1:1/v1');"
        "asyncio.run(rollout.run('builtin:guess', harness, episodes=1))"
    )
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ) as process:
        try:
            wait_until(lambda: len(pids_in(pids)) == 3)
            family = psutil.Process(process.pid).children(recursive=True)
            children = psutil.Process(process.pid).children()
        finally:
            process.kill()
        for child in children:  # as Ray does to an actor's
            child.kill()
    assert set(pids_in(pids)) < {each.pid for each in family}
    wait_until(lambda: not any(is_running(each.pid) for each in family))
