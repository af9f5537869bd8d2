"""Which envs are found to count their resets."""

import os
from operator import methodcaller

import numpy as np
import pytest

from rollout_host.trials.snapshots import snapshot
from tests.support.lives import HEAD, env_with, life
from tests.support.processes import wait_until

NUMPY = "import numpy as np"
LOG = "open(Path(__file__).parent / 'log', 'a').write"
NOISE = "self.noise = [random.random() < 0.5 for _ in range(30)]"


def counts(folder, top="", init="pass", reset="pass", **arguments):
    text = env_with(f"{NUMPY}\n{top}", init, reset)
    return life(folder, text, methodcaller("counts", **arguments))


@pytest.mark.parametrize(
    ("top", "init", "reset"),
    [
        ("", "self.n = 0", f"self.n += 1; {NOISE}; self.secret = self.n // 50"),
        ("", "Env.n = 0", "Env.n += 1; self.secret = Env.n // 50"),
        ("n = 0", "pass", "global n; n += 1; self.secret = n // 50"),
        ("SEEN = {'n': 0}", "pass", "SEEN['n'] += 1"),
        ("def f(n=[0]): n[0] += 1", "pass", "f()"),
        ("", "self.next = itertools.count().__next__", "self.next()"),
        ("", "self.deck = itertools.cycle('ab')", "next(self.deck)"),
        ("", "self.deck = (n for n in range(99))", "next(self.deck)"),
        ("", "self.deck = iter([0] * 99)", "next(self.deck)"),
        ("", "self.deck = [0] * 10**6", "self.deck.pop(random.randrange(99))"),
        ("", "self.deck = [0, 0]", "self.deck.pop()"),
        ("", "self.deck = set(range(99))", "self.deck.pop()"),
        ("", "self.deck = collections.deque(range(99))", "self.deck.rotate()"),
        ("", "self.deck = np.arange(99)", "self.deck = np.roll(self.deck, 1)"),
        ("", "self.deck = list(range(99)); random.shuffle(self.deck)", "self.deck.pop()"),
        ("", "self.rng = random.Random(42)", "self.rng.random()"),
        ("RNG = np.random.default_rng(0)", "pass", "RNG.random()"),
        ("random.seed(42)", "pass", "random.random()"),
        ("", "np.random.seed(0)", "np.random.rand()"),
        (
            "",
            "self.past = []",
            "self.past.append(0); return {'n': len(self.past), 'at': time.time()}",
        ),
        (
            "class D:\n  __slots__ = ('n',)",
            "self.data = [list(range(99)) for _ in range(99)]; self.a = [D()]; self.a[0].n = 0",
            "self.a[0].n = self.a[0].n + 1",
        ),
    ],
)
def test_an_env_counts_even_if_no_reply_shows_it(tmp_path, top, init, reset):
    assert counts(tmp_path, top, init, reset) is True


@pytest.mark.parametrize(
    ("init", "reset"),
    [
        ("pass", "return {'same': 1}"),
        ("pass", "return {'at': time.time(), 'id': str(uuid.uuid4()), 'in': tempfile.mktemp()}"),
        ("self.rng = np.random.default_rng()", "self.secret = self.rng.random()"),
        ("self.past = []", "self.past.append(bytearray(99))"),
        ("Env.past = {}", "Env.past[len(Env.past)] = 'a'"),
        ("self.past = np.zeros(0)", "self.past = np.append(self.past, 1)"),
        ("self._reset_count = 0", "self._reset_count += 1"),
        ("self.rng = random.Random(42); self.rng.random()", "pass"),
        ("pass", "random.seed(42); return {'drawn': random.random()}"),
        (
            "pass",
            "self.child = subprocess.Popen(['cat'], stdin=-1); self.log = tempfile.TemporaryFile()",
        ),
    ],
)
def test_an_env_does_not_count(tmp_path, init, reset):
    assert counts(tmp_path, "", init, reset) is False


@pytest.mark.parametrize(("arguments", "expected"), [({"seed": 1}, False), ({}, True)])
def test_a_seed_may_end_the_counting(tmp_path, arguments, expected):
    reset = "seed and self.rng.seed(seed); return {'drawn': self.rng.random()}"
    assert counts(tmp_path, "", "self.rng = random.Random(0)", reset, **arguments) is expected


@pytest.mark.parametrize(
    "drawn", ["random.random() < 0.5", "(np.random.rand(9, 9) < 0.2).tolist()"]
)
def test_chance_is_seldom_taken_for_counting(tmp_path, drawn):
    text = env_with(NUMPY, reset=f"return {{'drawn': {drawn}}}")
    assert life(tmp_path, text, lambda it: sum(it.counts() for _ in range(12))) <= 2


@pytest.mark.parametrize(("body", "expected"), [("app.state.n += 1", True), ("pass", False)])
@pytest.mark.parametrize("where", ["app.state.n", "n"])
def test_an_app_written_by_hand_counts_in_its_state_or_a_closure(tmp_path, body, expected, where):
    text = f"""{HEAD}
from fastapi import FastAPI
def make():
    app = FastAPI()
    n = app.state.n = 0
    @app.post("/reset")
    def reset():
        nonlocal n
        {body.replace("app.state.n", where)}
        return {{"observation": {{}}}}
    app.post("/step")(lambda: {where})
    return app
app = make()
"""
    assert life(tmp_path, text, methodcaller("counts"), "app") is expected


@pytest.mark.parametrize(
    "reset", ["1 / 0", "os._exit(1)", "os.fork() or time.sleep(60); os._exit(1)"]
)
def test_nothing_is_known_if_the_first_reset_fails(tmp_path, reset):
    assert counts(tmp_path, reset=reset) is None


@pytest.mark.parametrize(
    ("reset", "resets"),
    [
        ("pass", 4),
        ("time.sleep(0.6)", 2),
        ("self.a = random.random()", 5),
        ("self.n = self.n + 1", 12),
    ],
)
def test_a_trial_uses_few_resets(tmp_path, reset, resets):
    counts(tmp_path, "", "self.n = 0", f"{LOG}('r'); {reset}")
    assert (tmp_path / "log").read_text() == "r" * resets


def test_a_trial_closes_the_env_and_leaves_no_process(tmp_path):
    start = "subprocess.Popen(['sleep', '60'], start_new_session=True).pid"
    text = env_with(reset=f"{LOG}(str({start}) + ' ')")
    text += f"    def close(self): {LOG}('closed')"
    assert life(tmp_path, text, methodcaller("counts")) is False
    *started, last = (tmp_path / "log").read_text().split()
    assert (len(started), last) == (4, "closed")
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/fd/0") for pid in started))


def test_a_look_at_much_data_is_bounded():
    rows = [{"text": "a" * 10**6, "n": list(range(99))} for _ in range(99)] * 10**4
    held = {"array": np.zeros(2**27), "rows": rows, "keys": dict.fromkeys(range(10**6))}
    held |= {"set": frozenset(range(10**6)), "bytes": bytes(2**30)}
    assert len(snapshot(held)) < 6000
