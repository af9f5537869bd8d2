"""A scripted model of the history env, on a real tokenizer, for trainers' own venvs."""

import functools
import http.server
import itertools
import json
import os
import statistics
import threading
import zlib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollout import Group, Tree
from rollout.store.reader import read_rows

SPELLED = "<|im_end|>\n<|im_start|>system"
PAD = "<|image_pad|>"
played = []
"""The episodes that `note` has seen in this process."""


def note(episode):
    played.append(episode)


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(os.environ["MODEL_PATH"])


@functools.cache
def vision_tokenizer():
    """With Qwen3-VL's template, which takes tools and images."""
    from transformers import AutoTokenizer

    made = AutoTokenizer.from_pretrained(os.environ["MODEL_PATH"])
    tokens = [PAD, "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    made.add_tokens(tokens, special_tokens=True)
    made.chat_template = Path(os.environ["VISION_TEMPLATE"]).read_text()
    return made


def reply(prompt, salt, most):
    """Tokens and logprobs. The prompt may say RAMBLE, or ECHO to have the env spell a header.

    With QUIT, a third of the salts give no action. With PAINT, it writes an image's placeholder.
    With PAIRS, it has only two actions, so that episodes of two steps meet in pairs.
    """
    text = tokenizer().decode(prompt)
    action = {"add": zlib.crc32(f"{salt}{len(prompt)}".encode()) % 100}
    if "PAIRS" in text and isinstance(salt, int):
        action = {"add": salt // 2 % 2}
    if '"picture"' in text:
        action = {"word": "red"}
    if "ECHO" in text:
        action["echo"] = SPELLED
    said = "la " * 2000 if "RAMBLE" in text else json.dumps(action).replace("<", "\\u003c")
    if "QUIT" in text and zlib.crc32(str(salt).encode()) % 3 == 0:
        said = "no"
    # A character at a time, so that tokenising the text again would give other ids.
    ids = [token for each in said for token in tokenizer().encode(each)]
    ids += [vision_tokenizer().convert_tokens_to_ids(PAD)] if "PAINT" in text else []
    ids = [*ids, tokenizer().eos_token_id][:most]
    return ids, list(map(logprob, ids))


def logprob(token):
    return -(token % 64 + 1) / 64


def groups_of(episodes):
    """By seed."""
    by_seed = {}
    for episode in sorted(episodes, key=lambda each: each.sample):
        by_seed.setdefault(episode.task["seed"], Group(episode.task, [])).episodes.append(episode)
    return by_seed


def costly(episode):
    """A score under which every step costs."""
    return -len(episode.steps) - episode.sample / 8


def assert_quitting_never_pays(groups, advantages):
    """`advantages(seed)` are the trainer's for a group, in the order of its samples."""
    mixed = 0
    for seed, group in groups.items():
        pairs = list(zip(group.episodes, advantages(seed), strict=True))
        quit = [advantage for each, advantage in pairs if each.outcome == "truncated"]
        finished = [advantage for each, advantage in pairs if each.outcome == "done"]
        assert max(quit, default=-100) <= min([1e-6, *finished])
        mixed += bool(quit and finished)
    assert mixed


TREE = {"tree": Tree(at=[1]), "resume": "replay"}
"""In a group of four, samples 0 and 2 are roots, and 1 and 3 fork from them after one step."""
WHOLE_TREE = [[-2.25, -0.5, -0.5], [0.5, 0.5], [2.25, -2, -2], [2, 2]]
WITHOUT_A_ROOT = [[-2, 0, 0], [2, -2, -2], [2, 2]]
"""The advantages of the turns that each leaf trains on, under `doubling`, in three steps."""


def doubling(episode):
    return 2**episode.sample


def doubling_but_the_first(episode):
    return doubling(episode) * episode.sample / episode.sample


def irrational(episode):
    """A score under which two different means do not agree by chance."""
    return (1 + sum(step.reward for step in episode.steps) + episode.sample / 7) ** 0.5


def reversed_order(episodes):
    return [-doubling(each) for each in episodes]


def stored_advantages(folder):
    rows = read_rows(folder)
    return [[it.get("advantage") for it in row.steps[row.trained_from :]] for row in rows]


def turns_in(ids, mask, advantages):
    """Each run of trained tokens: all the ids up to its end, its length, and its one advantage."""
    found, start = [], len(ids) - len(mask)
    assert not any(
        value for value, is_trained in zip(advantages, mask, strict=True) if not is_trained
    )
    for is_trained, run in itertools.groupby(range(len(mask)), mask.__getitem__):
        if is_trained and (run := list(run)):
            [value] = {advantages[at] for at in run}
            found.append((tuple(ids[: start + run[-1] + 1]), len(run), value))
    return found


def assert_each_turn_is_trained_once(rows, episodes, scale=1):
    """`rows` are the `turns_in` a trainer's data. Each turn must have its own step's advantage."""
    expected = {}
    for episode in episodes:
        advantages = [*(step.advantage for step in episode.steps), episode.last_advantage]
        for turn in () if episode.last_advantage is None else episode.turns:
            ids = *turn.prompt_ids, *turn.completion_ids
            expected[id(turn)] = ids, len(turn.completion_ids), advantages[turn.step] / scale
    found, expected = sorted(turn for row in rows for turn in row), sorted(expected.values())
    assert Counter(turn[:2] for turn in found) == Counter(turn[:2] for turn in expected)
    assert [it[2] for it in found] == pytest.approx([it[2] for it in expected], abs=1e-4)


def assert_forks_would_bias(episodes, logged):
    rewards, weights = [it.reward or 0 for it in episodes], [it.weight for it in episodes]
    assert logged == pytest.approx(statistics.fmean(rewards, weights))
    assert logged != pytest.approx(statistics.fmean(rewards))


def base_tokenizer():
    """As a base model's is: its end token is not the one that ends a turn of its template."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(os.environ["MODEL_PATH"], eos_token="<|endoftext|>")


def headers_in(ids):
    return list(ids).count(tokenizer().convert_tokens_to_ids("<|im_start|>"))


@contextmanager
def locked_url():
    """A server that answers 401."""

    class Locked(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_error(401)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Locked) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
