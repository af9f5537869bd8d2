"""Text for a model, and the action in what a model wrote."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollout_transports.errors import InvalidAction

_MAX_FALSE_STARTS = 200  # keeps the search linear on text that is full of broken objects
_OBJECT_START = re.compile(r'\{\s*["}]')  # which the braces of formulas and of most code are not
_LOOSE_START = re.compile(r"""\{\s*(?:['“‘\\]|(\w{1,80})\s*:|[^{}]*+\Z)""")  # noqa: RUF001
_WITHIN = re.compile(r"[\]\s]*[},]")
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
_KEY_REACH = 80  # characters, which is room for a line break and any indent
_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*([\w+#.-]*)")
_BARE_CODE = re.compile(r"\s*(def \w+\(|class \w+[(:]|import \w|from [\w.]+ import |@\w)")
_NOT_SOURCE = {"bash", "console", "json", "log", "output", "plaintext", "sh", "shell", "text"}


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def fenced(code: str | None) -> str | None:
    """Python source as a Markdown block, in a fence that the source cannot close."""
    if not code:
        return None
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning in a reply, and the rest. A block that is never closed runs to the end."""
    if not _TAG.search(text) or _is_one_object(text):  # whose strings may hold any tag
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
        else:  # the chat template opened it
            reasoning += rest
            rest, position = [], tag.end()
    return "".join(reasoning).strip(), ("".join(rest) + text[position:]).strip()


def _is_one_object(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return type(json.loads(text, strict=False)) is dict
    return False


def json_object(text: str) -> dict[str, Any]:
    """The last JSON object outside the reasoning. If that is broken, those before are drafts."""
    decoder, text = json.JSONDecoder(strict=False), split_reasoning(text)[1]
    found: dict[str, Any] | None = None
    position = false_starts = 0
    broken, written = False, ""
    while start := _OBJECT_START.search(text, position):
        try:
            latest, position = decoder.raw_decode(text, start.start())
            if not (false_starts and _is_member(text, start.start())):
                written = text[start.start() : position] if latest else written
                found, broken = latest or found or {}, broken and not latest
                broken |= _is_within_another(text, start.start(), position)
        except (ValueError, RecursionError) as error:
            # No part of a broken object may pass as the action, before its error or after it.
            position = max(start.start() + 1, getattr(error, "pos", 0))
            false_starts, broken = false_starts + 1, True
            if false_starts > _MAX_FALSE_STARTS:
                raise InvalidAction("the text is full of broken JSON; write one object") from None
    if broken or (found is not None and _is_taken_back(found, text, position)):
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
    before = text[max(0, start - _KEY_REACH) : start].rstrip()
    after = text[end : end + _KEY_REACH]
    is_left_open = after.count("}") > after.count("{")
    return before.endswith((":", ",", "[")) and is_left_open and bool(_WITHIN.match(after))


def _is_taken_back(found: dict[str, Any], text: str, position: int) -> bool:
    """Whether another object follows that is not JSON. A set such as {x: x > 1} is none."""
    return any(it[1] is None or it[1] in found for it in _LOOSE_START.finditer(text, position))


def _is_member(text: str, position: int) -> bool:
    """Whether what starts here follows a quoted key, and so is inside another object."""
    return bool(_KEY_END.search(text, max(0, position - _KEY_REACH), position))


def code_action(text: str, field: str) -> dict[str, Any]:
    """The last block of source as `{field: code}`, or else a JSON object that has `field`."""
    answer = split_reasoning(text)[1]
    blocks = [(tag, code) for tag, code in _code_blocks(answer) if tag not in _NOT_SOURCE]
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
    """Each fenced block that is not blank, with its tag. One left open runs to the end."""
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
        indent = line[: len(line) - len(line.lstrip())]  # as of a block in a list item
        if code := "\n".join(each.removeprefix(indent) for each in body).rstrip().lstrip("\n"):
            yield opening[2].lower(), code
