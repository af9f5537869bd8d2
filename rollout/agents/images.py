"""Finds the images in a chat, and their places among a prompt's token ids."""

import base64
import importlib
import io
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from rollout_transports.errors import RolloutError, UsageError

from ..episodes.policy import CannotPlay
from .chat import Message

_PLACEHOLDER = "<|image_pad|>"


class ImageTokens:
    """The layout of Qwen's vision models, in which an image is a run of one placeholder token.

    `count` returns the length of that run for an image's data URL. Raises `UsageError` if the
    tokenizer or the image processor is of another kind.
    """

    def __init__(self, tokenizer: Any, image_processor: Any, count: Callable[[str], int]) -> None:
        added = tokenizer.get_added_vocab()
        if _PLACEHOLDER not in added or "Qwen2VL" not in type(image_processor).__name__:
            raise UsageError(
                "with this trainer, images need a Qwen vision model and its processor; use one, or "
                "leave out images"
            )
        self._placeholder, self._count = added[_PLACEHOLDER], lru_cache(maxsize=1024)(count)

    def split(self, ids: Sequence[int], images: Sequence[str]) -> Iterator[list[int] | str]:
        """Yield each stretch of text as its ids, and each run of placeholders as its image."""
        runs = [list(run) for _, run in groupby(ids, lambda each: each == self._placeholder)]
        if (places := sum(run[0] == self._placeholder for run in runs)) != len(images):
            raise CannotPlay(
                f"the chat has {len(images)} images, and its template made places for {places}; "
                "use the vision model's own chat template"
            )
        left = iter(images)
        return (next(left) if run[0] == self._placeholder else run for run in runs)

    def expand(self, ids: Sequence[int], images: Sequence[str]) -> list[int]:
        """Return the ids with each image's run at its full length, whatever length it had."""
        expanded: list[int] = []
        for part in self.split(ids, images):
            expanded += [self._placeholder] * self._count(part) if isinstance(part, str) else part
        return expanded

    def check_reply(self, ids: Sequence[int]) -> None:
        """Raise `RolloutError` for a placeholder in a reply, since no image belongs to it."""
        if self._placeholder in ids:
            raise RolloutError(f"the model wrote {_PLACEHOLDER}, which only an image may fill")


def image_urls(messages: Sequence[Message]) -> list[str]:
    """Return the data URL of each image in the messages, in order."""
    parts = (p for each in messages if isinstance(each["content"], list) for p in each["content"])
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def open_image(url: str) -> Any:
    """Return the image in a data URL as a PIL image. Every vision model's processor needs PIL."""
    file = io.BytesIO(base64.b64decode(url.partition(",")[2]))
    return importlib.import_module("PIL.Image").open(file).convert("RGB")
