"""Formats text for a model, and extracts JSON or code from a model's reply."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollout_transports.errors import InvalidAction

_MAX_FALSE_STARTS = 200  # keeps the search linear on text that is full of broken objects
_OBJECT_START = re.compile(r'\{\s*["}]')  # does not match the braces of formulas or most code
_MALFORMED_START = re.compile(r"""\{\s*(?:['“‘\\]|(\w{1,80})\s*:|[^{}]*+\Z)""")  # noqa: RUF001
_PARENT_CONTINUES = re.compile(r"[\]\s]*[},]")
# LaTeX whose one backslash JSON would read as a backspace, a form feed, a tab or a line break.
_BARE_LATEX = re.compile(
    r"(?<!\\)(?:\\\\)*\\(?:[bf][a-zA-Z]|(?:text[a-z]*|tfrac|tilde|rm)\{|right(?:arrow|[\\)\]|.])"
    r"|(?<!\\[nt]\\)(?:times|theta|tau|tanh?|triangle)(?![a-z])"  # unless it is indented code
    r"|(?:nabla|notin|rho|rangle|rceil|rfloor)(?![a-z])|neq(?:\\[a-z]{2}| [^=]|0(?! ?=)))"
)
THINKING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|end|>",
}
"""The tags that open and close a model's reasoning."""
_TAG = re.compile("|".join(map(re.escape, [*THINKING, *list(THINKING.values())[:-1]])))
# A tag in code or in quotes is part of an action.
_TAG_OR_QUOTED = re.compile(
    rf"""(?P<tag>{_TAG.pattern})|```(?:(?!\n</think>)[\s\S])*?```|(?<!\\)"(?:[^"\\\n]|\\.)*+\""""
    rf"""|['`]({_TAG.pattern})['`]"""
)
_KEY_END = re.compile(r'"\s*:[\s\[]*\Z')
_CONTEXT = 80  # characters to look at beside an object: room for a line break and any indent
_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*([\w+#.-]*)")
_BARE_CODE = re.compile(r"\s*(def \w+\(|class \w+[(:]|import \w|from [\w.]+ import |@\w)")
_NON_SOURCE_TAGS = {"bash", "console", "json", "log", "output", "plaintext", "sh", "shell", "text"}


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def fenced(code: str | None) -> str | None:
    """Return Python source as a Markdown block, in a fence that the source cannot close."""
    if not code:
        return None
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning and the rest. An unclosed block runs to the end."""
    if not _TAG.search(text) or _is_one_object(text):  # a JSON string may hold any tag
        return "", text
    reasoning, rest, position = list[str](), list[str](), 0
    while tag := _TAG_OR_QUOTED.search(text, position):
        rest.append(text[position : tag.start()])
        if not tag["tag"]:
            rest.append(tag[0])
            position = tag.end()
        elif closing := THINKING.get(tag[0]):
            end = text.find(closing, tag.end())
            end = len(text) if end < 0 else end
            reasoning.append(text[tag.end() : end])
            position = end + len(closing)
        else:  # a closing tag alone: the chat template opened the block
            reasoning += rest
            rest, position = [], tag.end()
    return "".join(reasoning).strip(), ("".join(rest) + text[position:]).strip()


def _is_one_object(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return type(json.loads(text, strict=False)) is dict
    return False


def json_object(text: str) -> dict[str, Any]:
    """Return the last JSON object outside the reasoning.

    Raises `InvalidAction` if there is none, or if the last is broken: earlier ones are only drafts.
    """
    decoder, text = json.JSONDecoder(strict=False), split_reasoning(text)[1]
    found: dict[str, Any] | None = None
    position = false_starts = 0
    broken, written = False, ""
    while start := _OBJECT_START.search(text, position):
        try:
            latest, position = decoder.raw_decode(text, start.start())
            if not (false_starts and _follows_key(text, start.start())):
                written = text[start.start() : position] if latest else written
                found, broken = latest or found or {}, broken and not latest
                broken |= _is_within_another(text, start.start(), position)
        except (ValueError, RecursionError) as error:
            # No part of a broken object may pass as the action, before its error or after it.
            position = max(start.start() + 1, getattr(error, "pos", 0))
            false_starts, broken = false_starts + 1, True
            if false_starts > _MAX_FALSE_STARTS:
                raise InvalidAction("the text is full of broken JSON; write one object") from None
    if broken or (found is not None and _is_superseded(found, text, position)):
        raise InvalidAction("the last JSON object is broken; write one whole object")
    if found is None:
        raise InvalidAction("the text holds no JSON object; reply with one")
    refuse_bare_latex(written)
    return found


def refuse_bare_latex(written: str) -> None:
    """Raise `InvalidAction` if decoding this JSON would turn LaTeX into control characters."""
    if _BARE_LATEX.search(written):
        raise InvalidAction("a backslash in the JSON is not escaped; write each one twice")


def _is_within_another(text: str, start: int, end: int) -> bool:
    """Return whether the object at `start:end` is a value in a larger one that is not JSON."""
    before = text[max(0, start - _CONTEXT) : start].rstrip()
    after = text[end : end + _CONTEXT]
    is_left_open = after.count("}") > after.count("{")
    return (
        before.endswith((":", ",", "[")) and is_left_open and bool(_PARENT_CONTINUES.match(after))
    )


def _is_superseded(found: dict[str, Any], text: str, position: int) -> bool:
    """Return whether a later, malformed object replaces `found`. A set like {x: x > 1} does not."""
    keys = (start[1] for start in _MALFORMED_START.finditer(text, position))
    return any(key in (None, *found) for key in keys)


def _follows_key(text: str, position: int) -> bool:
    """Return whether `position` follows a quoted key, and so lies inside another object."""
    return bool(_KEY_END.search(text, max(0, position - _CONTEXT), position))


def code_action(text: str, field: str) -> dict[str, Any]:
    """Return the last block of source as `{field: code}`, or else a JSON object that has `field`.

    Raises `InvalidAction` if the text has neither.
    """
    answer = split_reasoning(text)[1]
    blocks = [(tag, code) for tag, code in _code_blocks(answer) if tag not in _NON_SOURCE_TAGS]
    # An untagged block after a tagged one is usually the program's output.
    sources = [code for tag, code in blocks if tag] or [code for _, code in blocks]
    if not sources and _BARE_CODE.match(answer):
        sources = [answer.strip()]
    if sources and not sources[-1].lstrip().startswith("{"):
        return {field: sources[-1]}
    with suppress(InvalidAction):
        if field in (found := json_object(answer)):
            return found
    raise InvalidAction("the text holds no code; reply with one fenced code block")


def _code_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield the tag and the code of each fenced block. An unclosed block runs to the end."""
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        opening = _FENCE.search(line)
        if opening is None or line[opening.end() :].strip():
            continue
        fence, body = opening[1], []
        for inner in lines:
            if inner.rstrip().endswith(fence):
                body.append(inner.rstrip().rstrip(fence[0]))  # it may close on a line of code
                break
            body.append(inner)
        indent = line[: len(line) - len(line.lstrip())]  # a block in a list item is indented
        if code := "\n".join(each.removeprefix(indent) for each in body).rstrip().lstrip("\n"):
            yield opening[2].lower(), code
