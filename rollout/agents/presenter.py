"""Turns an observation into the text and the images that a model is shown."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from rollout_envs.adapters.adapter import Adapter, fields_of, without_metadata
from rollout_transports.errors import describe
from rollout_transports.events import log

from ..episodes.episode import Episode
from ..episodes.policy import CannotPlay
from ..options import ModelOptions
from .templates import compile_template

Content: TypeAlias = str | list[dict[str, Any]]

# How the base64 of each kind of image begins.
_IMAGE_PREFIXES = {"iVBORw0KGgo": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp"}
_IMAGE = re.compile(
    rf"(data:image/[\w.+-]+;base64,)?({'|'.join(_IMAGE_PREFIXES)})[\w+/]{{20,}}=*", re.ASCII
)
_SIGN_OF_AN_IMAGE = re.compile(r"iVBORw0KGgo|/9j/4|^\[image\]$", re.MULTILINE)


class _TemplateFields(dict[str, Any]):
    """An observation's fields, for a template. It prints as the adapter renders it."""

    text: str
    hidden: Any

    def __str__(self) -> str:
        return self.text

    def __missing__(self, key: str) -> Any:
        if key == "metadata" and self.hidden is not None:
            return self.hidden
        raise KeyError(key)


class Presenter:
    """Shows observations as the adapter, the user's template and the other options say."""

    def __init__(self, adapter: Adapter, options: ModelOptions) -> None:
        self.adapter, self._options = adapter, options
        self._template = compile_template(options.template)
        self._warned = False

    def user_turn(self, episode: Episode, steps: int) -> Content:
        """Return the user's message for the observation that followed this many steps."""
        return with_images(*self.show_step(episode, steps))

    def show_step(self, episode: Episode, steps: int) -> tuple[str, list[str]]:
        """Return the text and the images of the observation that followed this many steps."""
        reply = episode.steps[steps - 1] if steps else episode.first
        assert reply is not None
        text, images = self.show(reply.observation)
        if self._template is None:
            if not (steps or self._options.show_metadata):
                _require_visible_fields(reply.observation, self.adapter)
            return text, images
        whole = fields_of(reply.observation)
        whole = whole if isinstance(whole, dict) else {"observation": whole}
        fields = _TemplateFields(without_metadata(whole))
        fields.text, fields.hidden = text, whole.get("metadata")
        try:
            text = self._template(
                task=episode.task,
                meta=episode.meta,
                observation=fields,
                turn=steps + 1,
                metadata=reply.metadata,
            )
        except Exception as error:  # the user's code
            raise CannotPlay(
                f"the template failed at turn {steps + 1} ({describe(error):.300}); it has a task "
                f"with {_names(episode.task)}, a meta with {_names(episode.meta)} and an "
                f"observation with {_names(fields)}"
            ) from error
        if not isinstance(text, str):
            raise CannotPlay(f"the template gave a {type(text).__name__}; return text")
        return text, images

    def show(self, observation: Any) -> tuple[str, list[str]]:
        """Return an observation's text, with no template applied, and its images as data URLs."""
        options, text, images = self._options, self.adapter.render(observation), list[str]()
        if options.show_metadata or options.observations == "text":
            text = self._restyled(text, observation)
        if options.images:
            fields = fields_of(observation)
            text, images = take_images(
                text, fields if options.show_metadata else without_metadata(fields)
            )
        elif not self._warned and _SIGN_OF_AN_IMAGE.search(text):
            self._warned = True
            log().warning("images_not_sent", advice="for a model that sees, add --images (images=)")
        return text, list(dict.fromkeys(images))

    def _restyled(self, text: str, observation: Any) -> str:
        """Apply `show_metadata` and `observations="text"` to the adapter's rendering."""
        shown, whole = None, fields_of(observation)
        asked = self._options.show_metadata and isinstance(whole, dict) and whole.get("metadata")
        with suppress(ValueError, RecursionError):
            shown = json.loads(text) if text.startswith("{") else None
        if shown is None:  # the adapter does not render JSON
            return f"{text}\n\nmetadata: {_json(asked)}" if asked else text
        shown |= {"metadata": asked} if asked else {}
        return (
            "\n".join(_lines(shown, "")) if self._options.observations == "text" else _json(shown)
        )


def _require_visible_fields(observation: Any, adapter: Adapter) -> None:
    """Raise `CannotPlay` if all that the observation holds is in its hidden metadata."""
    fields = fields_of(observation)
    has_metadata = isinstance(fields, dict) and fields.get("metadata")
    is_empty = has_metadata and all(
        each in (None, "", [], {}) for each in without_metadata(fields).values()
    )
    if is_empty and adapter.render(observation) == Adapter.render(adapter, observation):
        raise CannotPlay(
            "the first observation is empty but for its metadata, which may hold the solution; "
            "show that with --show-metadata (show_metadata=), or choose fields with --template"
        )


def with_images(text: str, images: list[str]) -> Content:
    """Return a message's content: the text alone, or the text and the images as parts."""
    if not images:
        return text
    parts = [{"type": "image_url", "image_url": {"url": each}} for each in images]
    return [{"type": "text", "text": text}, *parts]


def take_images(text: str, fields: Any) -> tuple[str, list[str]]:
    """Return the text with `[image]` for each image in the fields, and the images as data URLs."""
    images = []
    for found in _images_in(fields):
        text = text.replace(found[0], "[image]")
        images.append(
            f"data:image/{_IMAGE_PREFIXES[found[2]]};base64,{found[0][len(found[1] or '') :]}"
        )
    return text, images


def _images_in(fields: Any) -> Iterator[re.Match[str]]:
    if isinstance(fields, str) and (found := _IMAGE.fullmatch(fields)):
        yield found
    elif isinstance(fields, dict | list):
        for each in fields.values() if isinstance(fields, dict) else fields:
            yield from _images_in(each)


def _lines(value: Any, indent: str) -> Iterator[str]:
    """Yield a line for each field. Text keeps its line breaks, and a flat list is one line."""
    named = isinstance(value, dict)
    for name, each in value.items() if named else enumerate(value):
        label = f"{indent}{name}:" if named else f"{indent}-"
        is_nested = isinstance(each, list) and any(isinstance(e, dict | list) for e in each)
        if is_nested or (isinstance(each, dict) and each):
            yield label
            yield from _lines(each, indent + "  ")
        elif isinstance(each, str) and each:
            yield label + ("\n" if "\n" in each else " ") + each
        else:
            yield f"{label} {_json(each)}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _names(fields: dict[str, Any]) -> str:
    return ", ".join(map(str, fields))[:200] or "nothing"
