"""Each family's real chat template and control tokens, over a small vocabulary."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


def _qwen(thought, text, calls, *, thinks=False):
    written = [json.dumps({"name": name, "arguments": given}) for name, given in calls]
    parts = [text, *(f"<tool_call>\n{each}\n</tool_call>" for each in written)]
    return (
        f"<think>\n{thought}\n</think>\n\n" * thinks + "\n".join(filter(None, parts)) + "<|im_end|>"
    )


def _llama(thought, text, calls):
    return (
        json.dumps({"name": calls[0][0], "parameters": calls[0][1]}) if calls else text
    ) + "<|eot_id|>"


def _harmony(thought, text, calls):
    start = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>"
    if not calls:
        return f"{start}final<|message|>{text}<|return|>"
    name, given = calls[0]
    header = f"{start}commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{json.dumps(given)}<|call|>"


@dataclass(frozen=True)
class Family:
    template: str
    special: str
    """The first is the end of a text, and the second its start."""
    write: Callable
    """What the model generates for a thought, a text and some calls."""
    most_calls: int = 1
    added: str = ""
    options: dict = field(default_factory=dict)
    thought_as: str | None = None
    """The field in which a server gives its reasoning to the template."""


_QWEN = "<|im_end|> <|endoftext|> <|im_start|>"
_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
FAMILIES = {
    "qwen2.5": Family("qwen2_5", _QWEN, _qwen, 2, "<tool_call> </tool_call>"),
    "qwen3": Family(
        "qwen3",
        _QWEN,
        lambda *it: _qwen(*it, thinks=True),
        2,
        _TAGS,
        thought_as="reasoning_content",
    ),
    "qwen3, not thinking": Family("qwen3", _QWEN, _qwen, 2, _TAGS, {"enable_thinking": False}),
    "llama3": Family(
        "llama3_1",
        "<|eot_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|>",
        _llama,
    ),
    "gemma": Family(
        "gemma3",
        "<eos> <bos> <start_of_turn> <end_of_turn>",
        lambda _, text, __: f"{text}<end_of_turn>",
        0,
    ),
    "gpt-oss": Family(
        "gptoss",
        "<|return|> <|startoftext|> <|start|> <|end|> <|message|> <|channel|> <|call|> "
        "<|constrain|>",
        _harmony,
        thought_as="thinking",
    ),
}


@cache
def tokenizer_of(name):
    family, raw = FAMILIES[name], Tokenizer(models.BPE())
    template = (TEMPLATES / f"{family.template}.jinja").read_text()
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    raw.train_from_iterator(
        [template],
        trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False),
    )
    raw.add_special_tokens(special := family.special.split())
    raw.add_tokens([AddedToken(each, normalized=False) for each in family.added.split()])
    return PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token=special[0], bos_token=special[1], chat_template=template
    )


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)
