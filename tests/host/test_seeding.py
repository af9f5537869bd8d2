"""Which generators differ between episodes, which repeat, and what a replay is given."""

import os
import random
from contextlib import ExitStack
from operator import methodcaller

import numpy as np
import pytest

from tests.support.lives import env_with, forked, life

NUMPY = "import numpy as np"
UNSEEDED = ["random", "random.Random()", "np.random", "np.random.default_rng()"]
UNSEEDED += ["np.random.RandomState()", "np.random.default_rng(np.random.SeedSequence())"]
DRAW = "return {'drawn': self.rng.random()}"


def made_by(stage, maker):
    if stage == "import":
        return env_with(f"{NUMPY}\nRNG = {maker}", "self.rng = RNG", DRAW)
    return env_with(NUMPY, f"self.rng = {maker}", DRAW)


@pytest.mark.parametrize("stage", ["import", "constructor"])
@pytest.mark.parametrize("maker", UNSEEDED)
def test_an_unseeded_generator_differs_in_each_fork_and_follows_a_seed(tmp_path, stage, maker):
    def play(it):
        assert not it.build().rerun_reason
        return [it.episode(seed)["drawn"] for seed in (1, 1, 2, None, None)]

    one, other = (life(tmp_path, made_by(stage, maker), play) for _ in range(2))
    assert one[0] == one[1] and one[:3] == other[:3]
    assert len({*one, *other}) == 6


def test_generators_get_different_seeds_and_one_made_in_the_reset_gets_none(tmp_path):
    reset = "return {'drawn': [it.random() for it in (random, self.a, self.b, random.Random())]}"
    text = env_with(init="self.a, self.b = random.Random(), random.Random()", reset=reset)
    one, other = life(tmp_path, text, lambda it: [it.episode(1)["drawn"] for _ in range(2)])
    assert one[:3] == other[:3] and len({*one, *other}) == 5
    assert one[0] == random.Random(1).random()


@pytest.mark.parametrize("stage", ["import", "constructor"])
@pytest.mark.parametrize(
    ("maker", "first"),
    [
        ("random.seed(42) or random", random.Random(42).random()),
        ("np.random.seed(0) or np.random", np.random.RandomState(0).random()),
        ("random.Random(42)", random.Random(42).random()),
        ("copy.deepcopy(random.Random(42))", random.Random(42).random()),
        ("np.random.RandomState(0)", np.random.RandomState(0).random()),
        ("np.random.default_rng(2**100)", np.random.default_rng(2**100).random()),
    ],
)
def test_a_fixed_seed_is_left_alone(tmp_path, stage, maker, first):
    def play(it):
        assert not it.build().rerun_reason
        return [forked(forked, it.episode, seed)["drawn"] for seed in (None, 1)]

    assert life(tmp_path, made_by(stage, maker), play) == [first, first]


@pytest.mark.parametrize(
    ("top", "is_fixed"), [("", False), ("np.random.seed(0)", True), ("np.random.rand()", False)]
)
def test_a_seed_is_seen_in_the_import_that_first_loads_numpy(tmp_path, top, is_fixed):
    text = env_with(f"{NUMPY}\n{top}", "self.rng = np.random", DRAW)
    drawn = life(tmp_path, text, methodcaller("episode", 5), fresh=True)["drawn"]
    assert drawn == np.random.RandomState(0 if is_fixed else 5).random()


@pytest.mark.parametrize(
    "undo", ["random.seed()", "random.setstate(saved)", "random.seed(time.time())"]
)
def test_a_fixed_seed_that_the_env_gives_up_is_not_kept(tmp_path, undo):
    init = f"saved = random.getstate(); random.seed(1); {undo}; self.rng = random"

    def play(it):
        it.build()
        return {it.episode()["drawn"] for _ in range(3)}

    assert len(life(tmp_path, env_with(init=init, reset=DRAW), play)) == 3


@pytest.mark.parametrize("maker", UNSEEDED)
def test_a_constructor_that_draws_repeats_with_a_seed(tmp_path, maker):
    init = f"self.rng = {maker}; self.built = self.rng.random()"
    text = env_with(NUMPY, init, "return {'built': self.built, 'drawn': self.rng.random()}")

    def play(it):
        return [forked(lambda s: it.build(s) and it.reset(s), s) for s in (1, 1, 2, None, None)]

    seen = life(tmp_path, text, play)
    assert seen[0] == seen[1]
    assert len({value for each in seen for value in each.values()}) == 8


@pytest.mark.parametrize("maker", ["random.Random(3)", "np.random.seed(3) or np.random"])
@pytest.mark.parametrize(("reset", "distinct"), [("pass", 3), ("self.rng.seed(3)", 1)])
def test_steps_differ_between_episodes_unless_the_reset_seeds_them(
    tmp_path, maker, reset, distinct
):
    step = "return {'drawn': self.rng.random()}, 0, True"
    text = env_with(NUMPY, f"self.rng = {maker}", reset, step)

    def play(it):
        def episode(deal):
            it.start(), it.reset(), it.generators.after_reset(deal)
            return it.step()["drawn"]

        it.build()
        return [forked(episode, deal) for deal in (0, 1, 2, 0, 1, 2)]

    drawn = life(tmp_path, text, play)
    assert drawn[:3] == drawn[3:] and len(set(drawn)) == distinct
    assert drawn[0] in (random.Random(3).random(), np.random.RandomState(3).random())


EVERYTHING = """return {'drawn': [
    os.urandom(5).hex(), urandom(3).hex(), str(uuid.uuid4()), secrets.token_hex(),
    random.SystemRandom().random(), random.Random().random(), random.random(), self.rng.random(),
    np.random.default_rng().random(), np.random.rand(), tempfile.mktemp()]}"""


@pytest.mark.parametrize("has_template", [True, False])
def test_a_replay_draws_what_its_parent_did_even_if_that_was_a_clone(tmp_path, has_template):
    top, init = f"{NUMPY}\nfrom os import urandom", "self.rng = np.random.default_rng()"
    text = env_with(top, init, EVERYTHING, f"{EVERYTHING}, 0, False")

    def play(it):
        cloning = ExitStack()

        def clone(first):
            cloning.close()
            return first + it.step()["drawn"], it.generators.entropy.recording()

        def parent():
            first = it.start() and it.reset()["drawn"]
            cloning.enter_context(it.generators.cloning())
            return forked(forked, clone, first)

        def replay(entropy):
            drawn = it.start(entropy) and it.reset()["drawn"] + it.step()["drawn"]
            assert it.generators.entropy.recording() == entropy
            return drawn, it.step()["drawn"]

        if has_template:
            it.build()
        drawn, entropy = forked(parent)
        return drawn, forked(parent)[0], forked(replay, entropy), forked(replay, entropy)

    drawn, unrelated, (replayed, later), (_, other_later) = life(tmp_path, text, play)
    assert replayed == drawn and not set(drawn) & set(unrelated)
    assert later[0] != other_later[0]


def test_the_envs_own_fork_does_not_reuse_a_recording(tmp_path):
    def play(it):
        def draw(entropy):
            it.start(entropy)
            return forked(lambda: os.urandom(16)), os.urandom(16), it.generators.entropy.recording()

        return forked(draw, forked(draw, None)[2])[:2]

    in_its_fork, own = life(tmp_path, env_with(), play)
    assert in_its_fork != own


def test_a_recording_is_bounded(tmp_path):
    def play(it):
        return it.start() and it.reset()["size"], it.generators.entropy.recording()

    text = env_with(reset="return {'size': len(os.urandom(10**6))}")
    assert life(tmp_path, text, play) == (10**6, None)
