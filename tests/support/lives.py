"""An env's life in the host, without the host: each stage runs in a fork, as it does there."""

import os
import pickle
import subprocess
import sys
import textwrap
import traceback

from rollout_host.env_factory import EnvFactory
from rollout_host.event_loop import LazyLoop
from rollout_host.loading import load
from rollout_host.seeding import Generators
from rollout_host.settings import HostSettings
from rollout_host.trials import construction, counting
from tests.support.processes import ROOT

HEAD = """
import collections, copy, itertools, os, random, secrets, socket, subprocess, tempfile, time, uuid
from pathlib import Path
"""


def env_with(top="", init="pass", reset="pass", step="pass"):
    return f"""{HEAD}
{textwrap.dedent(top)}
class Env:
    def __init__(self):
        {init}
    def reset(self, seed=None):
        {reset}
    def step(self, action):
        {step}
"""


def forked(function, *arguments):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(function(*arguments), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    return result


def life(folder, text, play, name="Env", fresh=False):
    """Return `play(Life)`. With `fresh` it runs in a new interpreter, which has loaded no NumPy."""
    (folder / "made.py").write_text(text)
    spec = f"{folder}/made.py:{name}"
    if not fresh:
        return forked(lambda: play(Life(spec, folder)))
    program = (
        "import pickle, sys; from tests.support.lives import Life; "
        "play, *given = pickle.load(sys.stdin.buffer); "
        "pickle.dump(play(Life(*given)), sys.stdout.buffer)"
    )
    given = pickle.dumps((play, spec, folder))
    return pickle.loads(
        subprocess.check_output([sys.executable, "-c", program], input=given, cwd=ROOT)
    )


class Life:
    def __init__(self, spec, folder):
        for name in [each for each in sys.modules if each.partition(".")[0] == "tests"]:
            del sys.modules[name]  # or they would be taken for the env's own
        if numpy := sys.modules.get("numpy"):  # an earlier test may have given it a fixed seed
            numpy.random.set_bit_generator(numpy.random.MT19937())
        self.generators, self.env = Generators(), None
        self.may_write = lambda path: path.startswith(f"{folder}/private")
        with self.generators.tracking():
            self.source = EnvFactory(load(spec), HostSettings(spec=spec), self.generators.reseed)

    def build(self, seed=None, entropy=None):
        self.generators.begin(seed, entropy)
        with construction.watch(self.generators, self.may_write) as seen:
            self.env = self.source.build(LazyLoop(), None)
        return seen

    def start(self, entropy=None):
        """Begin an episode's process, which is a fork of a template if the env has been built."""
        if self.env:
            self.generators.begin(None, entropy)
            self.generators.reseed()
        else:
            self.build(None, entropy)
        return self.env

    def reset(self, seed=None):
        self.generators.before_reset(seed)
        return self.env.reset({} if seed is None else {"seed": seed})["data"]["observation"]

    def step(self):
        return self.env.step({})["data"]["observation"]

    def episode(self, seed=None, entropy=None):
        """Return the first observation of an episode in a fork."""
        return forked(lambda: self.start(entropy) and self.reset(seed))

    def counts(self, **arguments):
        return counting.counts_resets(self.start, arguments, self.generators, lambda: None)
