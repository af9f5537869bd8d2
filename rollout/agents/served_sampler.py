"""A served model that takes token ids and gives them back."""

import asyncio
import os
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from rollout_envs.schemas import Schema
from rollout_transports.errors import UsageError, describe, how_to_set

from ..episodes.episode import Episode, Turn
from ..episodes.policy import CannotPlay
from .completion import IdsCompletion
from .model_server import ModelServer
from .options import ModelOptions
from .providers import PROVIDERS
from .served_model import response_format, sampling, seed_for

TEMPLATE_OPTIONS = "chat_template_kwargs"
"""The key of `extra_body` that a server would give to the template, which is now ours to render."""


class ServedSampler:
    def __init__(
        self, server: ModelServer, name: str, options: ModelOptions, schema: Schema | None
    ) -> None:
        self._server, self._name, self._options, self._schema = server, name, options, schema
        self._size: int | None = None
        self._asking = asyncio.Lock()

    async def context_size(self) -> int:
        async with self._asking:
            if self._size is None:
                self._size = await self._meet()
        return self._size

    async def generate(self, prompt: list[int], room: float, episode: Episode) -> Turn:
        server, options, usage = self._server, self._options, dict[str, int]()
        body = {
            **self._fields,
            "max_tokens": int(min(room, options.max_tokens or room)),
            **seed_for(options, episode),
            "prompt": prompt,
        }
        try:
            turn = await server.complete(self._path, to_json(body), IdsCompletion, usage)
            if turn.completion_ids is None:
                raise CannotPlay(
                    "the server did not give back the ids of its tokens, so they cannot be kept; "
                    "use vLLM, SGLang or llama.cpp, or leave out the tokenizer"
                )
            turn.usage = {"prompt": len(prompt), "completion": len(turn.completion_ids)}
            if not usage:
                server.spend(usage, turn.usage)
        finally:
            for name, count in usage.items():
                episode.usage[name] = episode.usage.get(name, 0) + count
        return turn

    async def _meet(self) -> int:
        """Find out which server it is, and the size of its context."""
        options, listed = self._options, await self._server.describe("/v1/models")
        models = listed.get("data") if isinstance(listed, dict) else None
        models = [each for each in models if isinstance(each, dict)] if type(models) is list else []
        # An adapter's entry has no size, and is listed after its base model.
        model: dict[str, Any] = next(
            (e for e in models if e.get("id") == self._name), next(iter(models), {})
        )
        provider = PROVIDERS.get(
            options.provider or str(model.get("owned_by")), self._server.provider
        )
        extra = {key: each for key, each in options.extra_body.items() if key != TEMPLATE_OPTIONS}
        self._path = provider.ids_path
        self._fields = {"model": self._name, **sampling(options), **provider.ids_fields}
        if self._schema:
            is_bare = provider.schema_field == "json_schema"
            self._fields[provider.schema_field] = (
                self._schema if is_bare else response_format(self._schema, True)
            )
        self._fields |= extra
        size = next(filter(None, (each.get("max_model_len") for each in [model, *models])), None)
        if not (size or options.context_tokens):
            match await self._server.describe("/props"):
                case {"default_generation_settings": {"n_ctx": found}}:
                    size = found
        sizes = [each for each in (size, options.context_tokens) if type(each) is int]
        if not sizes:
            setting = how_to_set("context_tokens", "context_tokens=")
            raise CannotPlay(f"the server does not say how long its context is; give {setting}")
        return min(sizes)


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
