"""Which constructors are run once, and which for each episode."""

import socket
from operator import methodcaller

import pytest

from rollout_host.audit import auditor
from rollout_host.trials import construction
from tests.support.lives import HEAD, env_with, forked, life

TOP = """
import numpy as np, sqlite3
HERE, OWN = Path(__file__).parent, random.Random()
"""
SLOW = "time.sleep(0.3)"
DRAWS, CLOCK = "draws at random", "seeds a generator from the clock"


def seen_of(folder, init, top=""):
    (folder / "private").mkdir()
    return life(folder, env_with(TOP + top, init), methodcaller("build"))


@pytest.mark.parametrize(
    "init",
    [
        "pass",
        "random.Random(42).shuffle([1, 2, 3])",
        "random.seed(42); random.random()",
        "np.random.seed(0); np.random.rand()",
        "np.random.RandomState(0).rand(); np.random.default_rng(0).random()",
        "self.a, self.b = random.Random(), np.random.default_rng()",
        f"uuid.uuid4(); tempfile.mkdtemp(dir=HERE / 'private'); {SLOW}",
        "(HERE / 'private/a').write_text('a'); (HERE / 'made.py').read_text()",
        "open(os.devnull, 'w').close(); HERE.mkdir(exist_ok=True); sqlite3.connect(':memory:')",
        "os.utime(HERE / 'made.py'); (HERE / 'made.py').chmod(0o600)",
        "one, other = socket.socketpair(); one.sendmsg([b'a'])",
    ],
)
def test_it_is_built_once(tmp_path, init):
    assert seen_of(tmp_path, init) == construction.ConstructorEffects(
        None, depends_on_seed=False, is_single_use=False
    )


@pytest.mark.parametrize(
    ("init", "why", "drew"),
    [
        (f"random.random(); {SLOW}", DRAWS, True),
        ("random.random(); random.seed(42)", DRAWS, True),
        ("np.random.rand(); np.random.seed(0)", DRAWS, True),
        ("OWN.random()", DRAWS, True),
        ("random.Random().random()", DRAWS, True),
        ("np.random.default_rng().random()", DRAWS, True),
        ("self.rng = np.random.RandomState(); self.rng.rand()", DRAWS, True),
        (f"secrets.choice('ab'); {SLOW}", DRAWS, False),
        (f"os.urandom(4); {SLOW}", DRAWS, False),
        ("random.Random(time.time())", CLOCK, False),
        ("np.random.seed(int(time.time() * 1e3) % 2**32)", CLOCK, False),
        ("self.a = np.random.default_rng(time.time_ns())", CLOCK, False),
        ("uuid.uuid4()", "makes a random name", False),
    ],
)
def test_one_that_is_random_runs_for_each_episode(tmp_path, init, why, drew):
    assert seen_of(tmp_path, init) == construction.ConstructorEffects(
        why, depends_on_seed=drew, is_single_use=why == DRAWS and not drew
    )


@pytest.mark.parametrize(
    ("init", "why"),
    [
        ("subprocess.run(['true'])", "starts a process"),
        ("os.system('true')", "starts a process"),
        ("(HERE / 'a').write_text('a')", "writes {}/a"),
        ("(HERE / 'a').mkdir()", "writes {}/a"),
        ("(HERE / 'private/a').touch(); (HERE / 'private/a').rename(HERE / 'a')", "writes {}/a"),
        ("sqlite3.connect(HERE / 'a').execute('create table t (a)')", "writes {}/a"),
        ("sqlite3.connect(f'file:{HERE}/a?mode=rwc', uri=True).execute('vacuum')", "writes {}/a"),
    ],
)
def test_one_that_acts_outside_runs_for_each_episode(tmp_path, init, why):
    expected = construction.ConstructorEffects(
        why.format(tmp_path), depends_on_seed=False, is_single_use=True
    )
    assert seen_of(tmp_path, init) == expected


def test_a_connection_is_remembered_until_the_next_episode_begins(tmp_path):
    def play(it):
        why = it.build().rerun_reason
        fork = forked(lambda: it.start() and auditor().connected)
        return why, auditor().connected, fork

    with socket.create_server(("127.0.0.1", 0)) as server:
        text = env_with(init=f"socket.create_connection({server.getsockname()}).close()")
        assert life(tmp_path, text, play) == ("connects to a socket", True, False)


def test_an_apps_start_up_may_draw_and_draws_alike_in_every_session(tmp_path):
    text = f"""{HEAD}
from fastapi import FastAPI
app, kept = FastAPI(), {{}}
app.router.on_startup.append(lambda: kept.update(order=random.random()))
app.post("/reset")(lambda: {{"observation": kept | {{"drawn": random.random()}}}})
app.post("/step")(lambda: 0)
"""

    def play(it):
        return forked(it.build), it.episode(), it.episode()

    seen, one, other = life(tmp_path, text, play, "app")
    assert not seen.rerun_reason
    assert one["order"] == other["order"] and one["drawn"] != other["drawn"]
