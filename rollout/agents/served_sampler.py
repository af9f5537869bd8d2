"""A served model that takes token ids and gives them back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from rollout_envs.adapters.schemas import Schema
from rollout_transports.errors import UsageError, describe, how_to_set

from ..episodes.episode import Episode, Turn
from ..episodes.policy import CannotPlay
from ..models.completion import IdsCompletion
from ..models.providers import PROVIDERS
from ..models.server import ModelServer
from .chat_tokens import ChatTokens
from .options import ModelOptions
from .served_model import response_format, sampling, seed_for

TEMPLATE_OPTIONS = "chat_template_kwargs"
"""The key of `extra_body` that a server would give to the template, which is now ours to render."""
# A server fills in what is not stated from the model's generation_config, and then samples from
# another distribution than the one that a trainer computes.
_PLAIN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
_PLAIN_SAMPLING |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True)
class ServedSampler:
    server: ModelServer
    options: ModelOptions
    tokens: ChatTokens
    schema: Schema | None

    async def context_size(self) -> int:
        provider, size = await self.server.identify()
        if not (sizes := [each for each in (size, self.options.context_tokens) if each]):
            setting = how_to_set("context_tokens", "context_tokens=")
            raise CannotPlay(f"the server does not say how long its context is; give {setting}")
        return min(sizes) - provider.reserved_tokens

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int]
    ) -> Turn:
        server, options = self.server, self.options
        path, fields = await self._request_for(stop_ids)
        body = {"model": server.model, **_PLAIN_SAMPLING, **sampling(options), **fields}
        body |= {key: each for key, each in options.extra_body.items() if key != TEMPLATE_OPTIONS}
        most = int(min(room, options.max_tokens or room))
        body |= {"max_tokens": most, **seed_for(options, episode), "prompt": prompt}
        turn = await server.complete(path, to_json(body), IdsCompletion, episode)
        if turn.completion_ids is None:
            raise CannotPlay(
                "the server did not give back the ids of its tokens, so they cannot be kept; "
                "use vLLM, SGLang or llama.cpp, or leave out the tokenizer"
            )
        if turn.usage is None:
            turn.usage = {"prompt": len(prompt), "completion": len(turn.completion_ids)}
            server.spend(episode.usage, turn.usage)
        if not set(stop_ids) & set(turn.completion_ids):
            await server.check_cut(turn, most)
        return turn

    async def _request_for(self, stop_ids: Sequence[int]) -> tuple[str, dict[str, Any]]:
        """Where the server takes token ids, and the fields that it has its own names for."""
        fields: dict[str, Any]
        provider, _ = await self.server.identify()
        if provider is PROVIDERS["llamacpp"]:
            stop = [self.tokens.decode([each]) for each in stop_ids]
            fields = {"return_tokens": True, "n_probs": 1, "repeat_penalty": 1}
            fields |= {"json_schema": self.schema} if self.schema else {}
            return "/completion", fields | {"stop": stop, "preserved_tokens": stop}
        fields = {"return_token_ids": True, "logprobs": 1, "stop_token_ids": stop_ids}
        fields |= {"response_format": response_format(self.schema, True)} if self.schema else {}
        return "/v1/completions", fields


def tokenizer_for(given: Any) -> Any:
    """A tokenizer of transformers, or its name or folder. It may block."""
    if isinstance(given, str | os.PathLike):
        return _load(os.fspath(given))
    if not hasattr(given, "apply_chat_template"):
        raise UsageError("tokenizer is a model's name, its folder, or a transformers tokenizer")
    return given


@lru_cache(maxsize=4)
def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError(
            "a tokenizer needs transformers; in the clone, run pip install '.[tokens]'"
        ) from None
    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the library has many kinds
        raise UsageError(
            f"cannot load the tokenizer {name} ({describe(error):.300}); check its name or folder"
        ) from None
