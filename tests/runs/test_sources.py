"""A resume never mixes two programs, and is not stopped by what is no change of the program."""

import json
import shutil
import subprocess
import sys
from functools import partial
from textwrap import dedent

import pytest

from rollout import Adapter, ModelPolicy, UsageError, batched, run
from rollout.runs.code_digests import digests_of
from rollout.runs.code_sources import describe_code_change, scorers_differ
from rollout.store.masking import checksum
from rollout.store.reader import read_manifest
from tests.support import runs
from tests.support.chat_server import chat_server, halving
from tests.support.released import Wrapper

PROJECT = {
    "mine.py": """
        from helpers import pick
        def act(episode):
            return {"n": pick()}
        def score(episode):
            return float(episode.steps[-1].reward > 0.5)
    """,
    "helpers.py": "def pick():\n    return 1\n",
    "shaping.py": """
        import rollout
        class Mine(rollout.Adapter):
            def action_payload(self, action):
                return {"n": action["n"] + 0}
    """,
    "world/app.py": """
        from rules import pay
        class app:
            def reset(self, seed=None):
                return {"observation": {"seed": seed}}
            def step(self, action):
                return {"observation": {}, "reward": pay(action["n"]), "done": True}
    """,
    "world/rules.py": "def pay(n):\n    return float(n == 1)\n",
    "sweep.toml": """
        episodes = 2
        out = "world/results"
        score = "mine:score"
        [envs.world]
        url = "./world"
        adapter = "shaping:Mine"
        [policies.mine]
        policy = "mine:act"
    """,
}
NO_PYC = {"PYTHONDONTWRITEBYTECODE": "1"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def gate(folder, *flags):
    flags = ["--threshold", "mean>=1", *flags]
    return runs.rollout("sweep", "sweep.toml", *flags, cwd=folder, env=NO_PYC)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("project"), PROJECT)
    done = gate(folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def project(played, tmp_path):
    """It lies elsewhere than when it was played."""
    return shutil.copytree(played, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("mine.py", "pick()}", "0}", "policy: act in mine.py"),
        ("helpers.py", "1", "0", "policy: pick in helpers.py"),
        ("mine.py", "> 0.5", "< 0.5", "score: score in mine.py"),
        ("shaping.py", "+ 0", "+ 1", "in shaping.py"),
        ("world/rules.py", "==", "!=", "env: rules.py"),
    ],
)
def test_an_edit_is_refused_with_its_file_though_nothing_is_left(project, file, old, new, named):
    before = (project / "world/results/run.json").read_bytes()
    edit(project / file, old, new)
    done = gate(project, "--strict")
    assert (done.returncode, named in done.stderr, "--accept-changes" in done.stderr) == (2, 1, 1)
    assert (project / "world/results/run.json").read_bytes() == before


def test_the_flag_accepts_an_edit_once_and_for_all(project):
    edit(project / "helpers.py", "1", "2 - 1")
    assert [gate(project, *flags).returncode for flags in (["--accept-changes"], [])] == [0, 0]


def test_a_move_comments_unused_code_and_a_file_that_nothing_imports_are_no_change(project):
    (project / "world/notes.py").write_text("x = 1")
    edit(project / "mine.py", "def act", "# A comment.\ndef other(episode): ...\ndef act")
    edit(project / "world/rules.py", "def pay", "# A comment.\ndef pay")
    edit(project / "sweep.toml", "episodes = 2", "episodes = 3")
    done = gate(project)
    assert done.returncode == 0, done.stderr
    assert len(runs.rows(project / "world/results")) == 3


def test_a_rescore_is_finished_only_by_the_scorer_that_began_it(project):
    def rescore(out, *flags):
        flags = ["--score", "mine:score", "--out", out, *flags]
        return runs.rollout("rescore", "world/results", *flags, cwd=project, env=NO_PYC)

    assert [rescore("a").returncode for _ in range(2)] == [0, 0]
    edit(project / "mine.py", "> 0.5", "< 0.5")
    assert "score: score in mine.py" in rescore("a").stderr
    assert rescore("b").returncode == 0
    played, a, b = (read_manifest(project / it).cells[0] for it in ("world/results", "a", "b"))
    assert (scorers_differ(played, a), scorers_differ(a, b)) == (False, True)
    assert rescore("a", "--accept-changes").returncode == 0


def make(n):
    return lambda episode: {"guess": 50 + n}


def with_default(n):
    def act(episode, n=n):
        return {"guess": 50 + n}

    return act


class Biased:
    __slots__ = ("n",)

    def __init__(self, n):
        self.n = n

    def __call__(self, episode):
        return {"guess": 50 + self.n}


def offset(episodes, n):
    return [{"guess": 50 + n} for _ in episodes]


def configured(n):
    config = {"offsets": [n]}
    return lambda episode: {"guess": 50 + config["offsets"][0]}


@pytest.mark.parametrize(
    "policy",
    [
        make,
        with_default,
        configured,
        Biased,
        lambda n: Biased(n).__call__,
        lambda n: Wrapper(make(n)),
        lambda n: batched(partial(offset, n=n)),
    ],
)
async def test_other_plain_values_are_another_policy(policy, tmp_path):
    play = partial(run, max_steps=1, out=tmp_path)
    await play(policy=policy(0), episodes=1)
    with pytest.raises(UsageError, match="the value of"):
        await play(policy=policy(1), episodes=2)
    assert (await play(policy=policy(0), episodes=2)).stats.resets == 1
    assert (await play(policy=policy(1), episodes=3, accept_changes=True)).stats.resets == 1


async def test_two_lambdas_on_one_line_are_two_scorers(tmp_path):
    above, below = (lambda episode: episode.reward > 0.5), (lambda episode: episode.reward < 0.5)
    for role in (lambda it: {"score": it}), (lambda it: {"metrics": {"high": it}}):
        await run(episodes=1, out=(out := tmp_path / next(iter(role(None)))), **role(above))
        with pytest.raises(UsageError, match=r"<lambda> in test_sources\.py"):
            await run(episodes=1, out=out, **role(below))


async def test_a_template_function_and_an_adapters_values_count(tmp_path):
    class Scaled(Adapter):
        def __init__(self, by):
            super().__init__()
            self.by = by

    def worded(prefix):
        return lambda observation, **others: f"{prefix}{json.dumps(observation)}"

    async with chat_server(lambda body: '{"guess": 1}') as server:
        for name, form in [
            ("table", lambda it: {"model": "m", "base_url": server.url, "template": it}),
            ("object", lambda it: ModelPolicy("m", base_url=server.url, template=it)),
        ]:
            play = partial(run, episodes=1, max_steps=1, out=tmp_path / name)
            await play(policy=form(worded("a")), adapter=Scaled(1))
            await play(policy=form(worded("a")), adapter=Scaled(1))
            with pytest.raises(UsageError, match=r"policy: the value of .*prefix"):
                await play(policy=form(worded("b")), adapter=Scaled(1))
            with pytest.raises(UsageError, match=r"adapter: the value of Scaled\.by"):
                await play(policy=form(worded("a")), adapter=Scaled(2))


async def test_what_a_policy_changes_as_it_plays_is_state(tmp_path):
    def counting(n):
        calls, seen = 0, {}

        def act(episode):
            nonlocal calls
            calls += 1
            seen[episode.task_index] = calls
            return {"guess": 50 + n}

        return act

    play, used = partial(run, max_steps=1, out=tmp_path), counting(0)
    for episodes, policy in enumerate([used, used, counting(0)], 1):
        assert (await play(policy=policy, episodes=episodes)).stats.resets == 1
    with pytest.raises(UsageError, match=r"\(policy: the value of act\.n in test_sources\.py\)"):
        await play(policy=counting(1), episodes=4)


SCRIPT = """
    import argparse, asyncio, json, re
    from pathlib import Path
    import rollout

    parser = argparse.ArgumentParser()
    parser.add_argument("--more", type=int, default=0)
    parser.add_argument("--bias", type=int, default=0)
    args = parser.parse_args()
    STORE = Path(globals().get("__file__", "x")).absolute().parent / "cache.json"
    CACHE = json.loads(STORE.read_text()) if STORE.exists() else {}
    DIGITS = re.compile("[0-9]")

    async def act(episode):
        CACHE[str(episode.task)] = 1
        STORE.write_text(json.dumps(CACHE))
        return {"guess": 50 + args.bias + len(DIGITS.findall("a1"))}

    async def main():
        result = await rollout.run(
            policy=lambda episode: act(episode), episodes=1 + args.more, max_steps=1, out="out"
        )
        print(result.stats.resets)

    asyncio.run(main())
"""


@pytest.mark.parametrize("from_a_file", [True, False])
def test_a_script_may_raise_its_episodes_and_keep_a_cache(from_a_file, tmp_path):
    def python(text, *flags, folder=tmp_path / "a"):
        write(folder, {"script.py": text})
        program = ["script.py"] if from_a_file else ["-c", dedent(text)]
        options = {"cwd": folder, "capture_output": True, "text": True, "timeout": 200}
        done = subprocess.run([sys.executable, *program, *flags], **options)
        return done.stdout.strip() or done.stderr.splitlines()[-1]

    assert python(SCRIPT) == "1"
    moved = shutil.copytree(tmp_path / "a", tmp_path / "deeper/b")
    assert python(SCRIPT.replace("episodes=1", "episodes=2"), "--more", "1", folder=moved) == "2"
    said = python(SCRIPT.replace("50 +", "50 -").replace("0-9", "a-z"), "--bias", "1")
    assert all(f" {name}" in said for name in ("act", "args.bias", "DIGITS"))


def test_a_file_that_is_edited_after_its_import_does_not_pass_for_what_is_loaded(tmp_path):
    def loaded():
        scope = {"__file__": str(file)}
        exec(file.read_text(), scope)
        return scope["act"]

    (file := tmp_path / "late.py").write_text("def act(episode): return 1")
    old = loaded()
    edit(file, "1", "2")
    assert digests_of(old) != digests_of(loaded())


@pytest.mark.parametrize("line", ["from pkg import deep", "import pkg.deep", "from . import deep"])
def test_a_module_that_a_function_imports_as_it_plays_counts_whole(line, tmp_path):
    files = {"pkg/__init__.py": "", "pkg/deep.py": "import numpy, more", "more.py": "N = 1"}
    write(tmp_path, files | {"pkg/mine.py": (text := f"def act(episode):\n    {line}\n")})
    exec(text, scope := {"__file__": str(tmp_path / "pkg/mine.py")})
    before = digests_of(scope["act"])
    edit(tmp_path / "more.py", "1", "2")
    after = digests_of(scope["act"])
    assert [name for name in before if before[name] != after[name]] == ["more.py"]
    assert {name for name in before if " " not in name} == {"__init__.py", "deep.py", "more.py"}


def test_a_digest_cannot_confirm_a_guess_at_a_secret():
    def named(api_key):
        return lambda episode: api_key

    def unnamed(text):
        return lambda episode: text

    assert digests_of(named("hunter2")) == digests_of(named("another"))
    assert digests_of(unnamed("hunter2")) != digests_of(unnamed("another"))
    guesses = (f"guess{n}" for n in range(10**6))
    wrong = next(each for each in guesses if checksum(ascii(each)) == checksum("'hunter2'"))
    assert digests_of(unnamed(wrong)) == digests_of(unnamed("hunter2"))


async def test_a_released_models_settings_still_match(tmp_path):
    async with chat_server(halving) as server:
        model = {"model": "m", "base_url": server.url, "extra_body": {"tokenizer": "x"}}
        await run(policy=model, episodes=1, out=tmp_path)
        priced = partial(run, policy=model | {"forfeit_reward": 0}, episodes=2, out=tmp_path)
        with pytest.raises(UsageError, match="forfeit_reward was unset"):
            await priced()
        manifest = json.loads((tmp_path / "run.json").read_text())
        [cell] = manifest["cells"]
        del cell["sources"]
        cell["settings"]["extra_body"]["tokenizer"] = f"*** ({checksum('x')})"
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        with pytest.raises(UsageError, match="forfeit_reward was unset"):
            await priced()
        assert (await run(policy=model, episodes=2, out=tmp_path)).stats.resets == 1


@pytest.mark.parametrize(("old", "new"), [("v1", "v2"), ("seed(1)", "seed(2)"), ("] = 1", "] = 2")])
def test_the_statements_that_prepare_a_network_count(old, new, tmp_path):
    def digests():
        exec(file.read_text(), scope := {"__file__": str(file), "__name__": "net"})
        return digests_of(scope["act"])

    file = tmp_path / "net.py"
    file.write_text(
        "import array, io, random\nrandom.seed(1)\nWEIGHTS = 'v1.pt'\n"
        "net, bias = io.StringIO(), array.array('i', [0])\nnet.write(WEIGHTS)\nbias[0] = 1\n"
        "def act(episode): return net, bias, random.random()\n"
    )
    before = digests()
    edit(file, old, new)
    assert describe_code_change(before, digests())
