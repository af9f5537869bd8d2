"""Each form that an env comes in, unmodified."""

import os
import subprocess
import sys

import pytest

import rollout
from rollout import ConnectFailed, Local, Pool, UsageError, Wire
from tests.support import by_hand, hosted_envs, runs
from tests.support.hosts import DICE, ENVS

GAME = """
class Env:
    def reset(self):
        return {"text": open("words.txt").read()}

    def step(self, action):
        return {"observation": {}, "reward": WORTH, "done": True}
"""


def folder_with(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


async def nothing(episode):
    return {}


async def firsts_of(target, tasks, **options):
    async with Pool(target, size=len(tasks), **options) as pool, pool.sessions(len(tasks)) as envs:
        return [each.observation for each in await pool.gather_resets(envs, tasks)]


@pytest.mark.parametrize(
    ("manifest", "importing"),
    [
        (None, "from models import WORTH"),
        ("\ufeffapp: 'server.app:app'  # it\r\nport: 1\r\n", "from ..models import WORTH"),
        ("name: x\napp: envs.my_env.server.app:app", "from my_env.models import WORTH"),
    ],
)
async def test_a_folder(tmp_path, manifest, importing):
    files = {"models.py": "WORTH = 7", "server/app.py": f"{importing}\n{GAME}\napp = Env"}
    files |= {"words.txt": "hello"} | ({"openenv.yaml": manifest} if manifest else {})
    folder = folder_with(tmp_path / "my_env", files)
    assert (await rollout.run(folder, nothing, episodes=2)).cells[0].mean_reward == 7


def test_a_sweep_finds_a_folder_beside_its_file(tmp_path):
    app = f"import os\nWORTH = int(os.environ['WORTH'])\n{GAME}\napp = Env"
    sweep = 'episodes = 2\n[envs.a]\nurl = "./game"\nenv_vars = ["WORTH=5"]\n'
    sweep += f'[policies.p]\npolicy = "{ENVS}:draw"\n'
    folder_with(tmp_path / "work", {"game/app.py": app, "game/words.txt": "", "s.toml": sweep})
    assert runs.rollout("sweep", "work/s.toml", "--out", "out", cwd=tmp_path).returncode == 0
    assert [row["reward"] for row in runs.rows(tmp_path / "out")] == [5, 5]
    assert str(tmp_path) not in (tmp_path / "out/run.json").read_text()


@pytest.mark.parametrize(
    "target",
    [
        Local(hosted_envs.make_dice),
        Local(f"{hosted_envs.__file__}:Dice"),
        Local(DICE, import_each=True),
    ],
)
async def test_a_seed_decides_the_globals_and_without_one_sessions_differ(target):
    firsts = await firsts_of(target, [{"seed": 1}, {"seed": 1}, {"seed": 2}, {}, {}])
    assert len({each["pid"] for each in firsts}) == 5
    for generator in "global", "own":
        assert firsts[0][generator] == firsts[1][generator]
        assert len({each[generator] for each in firsts}) == 4


async def test_a_seed_does_not_outlast_its_episode_and_an_envs_own_seed_repeats_between_runs():
    runs = []
    for _ in range(2):
        async with Pool(DICE, size=2) as pool, pool.sessions(2) as envs:
            await pool.gather_resets(envs, [{"seed": 1}] * 2)
            one, other = await pool.gather_resets(envs)
            assert one.observation["global"] != other.observation["global"]
            ends = await pool.gather_steps(envs, [{"do": "end"}] * 2)
            runs.append({each.observation["fixed"] for each in ends})
    assert runs[0] == runs[1] and len(runs[0]) == 2


@pytest.mark.parametrize(("reuse", "processes"), [(True, 1), (False, 4)])
async def test_without_reuse_each_episode_has_a_new_process(reuse, processes):
    async with (
        Pool(DICE, size=1, reuse=reuse) as pool,
        rollout.collect(pool, hosted_envs.draw, [{}] * 4) as groups,
    ):
        assert len({g.episodes[0].first.observation["pid"] async for g in groups}) == processes


async def test_an_argument_that_the_env_does_not_take_is_doubted():
    cell = (await rollout.run(DICE, hosted_envs.draw, episodes=2, reset={"level": 3})).cells[0]
    assert "'level' is not one that the env takes" in by_hand.doubts(cell)["ignored_argument"]


@pytest.mark.parametrize(
    "leaves",
    [
        "socket.create_server(('127.0.0.1', 0))",
        "subprocess.Popen(['sleep', '60'])",
        "threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
    ],
)
async def test_an_import_that_cannot_be_forked_names_the_setting(tmp_path, leaves):
    text = f"import socket, subprocess, threading, time\nheld = {leaves}\nfrom {ENVS} import Dice"
    spec = f"{folder_with(tmp_path, {'held.py': text})}/held.py:Dice"
    with pytest.raises(ConnectFailed, match=r"leaves a .*--import-each"):
        await firsts_of(Local(spec), [{}])
    assert len(await firsts_of(Local(spec, import_each=True), [{}, {}])) == 2


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("import no_such_package.part", (), "it needs the package no_such_package; install"),
        ("import no_such_package", ("--import-each",), "it needs the package no_such_package"),
        ("1 / 0", (), "ZeroDivisionError"),
        ("app = 3", (), "gives a int, which has no reset and step"),
        ("other = 3", (), "has no attribute 'app'"),
    ],
)
def test_a_bad_import_names_its_cause(tmp_path, text, flags, words):
    folder_with(tmp_path, {"e/server/app.py": text})
    done = runs.rollout("run", "./e", "--policy", "random", *flags, cwd=tmp_path)
    assert done.returncode and words in " ".join(done.stderr.split())


def test_a_script_may_host_its_own_class(tmp_path):
    text = f"import rollout\nWORTH = 2\n{GAME}\ndef main():\n"
    text += (
        "    with rollout.SyncPool(rollout.Local(Env), size=1) as pool, pool.session() as env:\n"
    )
    text += "        print(env.reset().observation)\n"
    guarded, bare = f"{text}if __name__ == '__main__': main()", f"{text}main()"
    folder_with(tmp_path, {"words.txt": "hi", "guarded.py": guarded, "bare.py": bare})

    def run(script):
        return subprocess.run(
            [sys.executable, script], cwd=tmp_path, capture_output=True, text=True
        )

    assert run("guarded.py").stdout == "{'text': 'hi'}\n"
    assert 'if __name__ == "__main__"' in run("bare.py").stderr


def test_what_cannot_be_hosted_is_refused_at_once(monkeypatch):
    with pytest.raises(UsageError, match="top level"):
        Local(lambda: hosted_envs.Dice())
    with pytest.raises(UsageError, match="beside a server"):
        Pool([DICE, "127.0.0.1:1"], size=1)
    assert "http://local:8000" in repr(Pool("local:8000", size=1))
    monkeypatch.delattr(os, "fork")
    with pytest.raises(UsageError, match="needs fork"):
        Pool("./my_env", size=1)


def app_of(tmp_path, making):
    text = f"from tests.support.by_hand import *\napp = {making}"
    return f"local:{folder_with(tmp_path, {'made.py': text})}/made.py:app"


@pytest.mark.parametrize(
    "shape",
    ["", "action='bare', reset='query', reply='tuple'", "session='header', reply='inside'"],
)
async def test_an_app_with_one_global_env_plays_many_at_once_under_cuts(tmp_path, shape):
    app = app_of(tmp_path, f"ByHand(Shape({shape})).app()")
    options = {"episodes": 24, "concurrency": 8, "chaos": 0.1, "reset": by_hand.HARD}

    async def right(episode):
        return by_hand.RIGHT

    result = await rollout.run(app, right, metrics={"grade": "/grade#score"}, **options)
    [cell] = result.cells
    assert (cell.mean_reward, cell.scored, result.notes, result.stats.lost) == (30, 24, [], 0)
    assert cell.metrics["grade"] == 3 and by_hand.doubts(cell) == {}


async def test_its_shape_is_asked_for_and_stated_as_over_the_network(tmp_path):
    app = app_of(tmp_path, "silent_app()")
    assert "--wire action=bare" in (await by_hand.run(app)).stopped
    cell = await by_hand.run(app, wire=Wire(action="bare", reset="query"))
    assert (cell.mean_reward, by_hand.doubts(cell)) == (30, {})


async def test_an_app_with_only_a_socket_of_its_own(tmp_path):
    cell = await by_hand.run(app_of(tmp_path, "socket_app(shared=True)"), transport="ws")
    assert cell.mean_reward == 30
