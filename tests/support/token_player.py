"""A scripted model of the history env, on a real tokenizer, for trainers' own venvs."""

import functools
import http.server
import json
import os
import threading
import zlib
from contextlib import contextmanager
from pathlib import Path

from rollout import Group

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
    """
    text = tokenizer().decode(prompt)
    action = {"add": zlib.crc32(f"{salt}{len(prompt)}".encode()) % 100}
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
