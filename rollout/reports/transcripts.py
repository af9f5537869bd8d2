"""The transcripts on the page: a sample that is bounded in number and in bytes."""

import hashlib
import heapq
import json
import math
from typing import Any

from ..runs.format import Row
from .results import Scores
from .sheets import rows_by_cell
from .tally import CellTally, result_of, task_key
from .wording import compact

MOST_TRANSCRIPTS = 2000
MOST_BYTES = 12_000_000
MOST_BYTES_EACH = 200_000
LONGEST_TEXT = 4000


def sample(report: Scores, tallies: list[CellTally]) -> list[str]:
    """Transcripts as JSON that is safe inside a script element, in the order of the tasks.

    Each result of each cell gets an equal share, so rare failures are all kept. The draw depends on
    the task and not on the policy, so policies tend to be shown on the same tasks.
    """
    kept: list[tuple[float, tuple[int, int, int], int, str]] = []  # a heap, the first to go on top
    used, cutoff = 0, math.inf
    for place, row in rows_by_cell(report):
        result = result_of(row, tallies[place].success)
        draw = hashlib.blake2b(
            task_key(row.whole_task) + b"%d" % row.sample, digest_size=4
        ).digest()
        turn = int.from_bytes(draw) * tallies[place].results[result]
        if turn > cutoff:
            continue
        text = _encode(_transcript(row, place, result))
        heapq.heappush(kept, (-turn, (row.task_index, row.sample, place), _size(text), text))
        used += _size(text)
        while len(kept) > MOST_TRANSCRIPTS or used > MOST_BYTES:
            latest, _, size, _ = heapq.heappop(kept)
            used, cutoff = used - size, -latest
    return [text for *_, text in sorted(kept, key=lambda each: each[1])]


def _transcript(row: Row, place: int, result: str) -> dict[str, Any]:
    """A long episode keeps its beginning and its end."""
    turns: dict[int, dict[str, Any]] = {}
    transcript = {
        "cell": place,
        "task": _clip(compact(row.whole_task)),
        "sample": row.sample,
        "result": result,
        "outcome": row.outcome,
        "reward": row.reward,
        "attempts": row.attempts,
        "seconds": round(row.seconds, 3),
        "error": _clip(row.error or ""),
        "length": len(row.steps),
        "first": row.first and _turn(row.first),
        "last": row.last_decision and _turn({**row.last_decision, "decision": row.last_decision}),
        "steps": turns,
    }
    room = MOST_BYTES_EACH - _size(_encode(transcript))
    for taken in range(len(row.steps)):
        index = len(row.steps) - 1 - taken // 2 if taken % 2 else taken // 2
        turn = _turn(row.steps[index])
        room -= _size(_encode({index + 1: turn}))
        if room < 0:
            break
        turns[index + 1] = turn
    return transcript


def _turn(step: dict[str, Any]) -> dict[str, str]:
    match step:
        case {"decision": {"info": dict(info)}}:
            pass
        case _:
            info = {}
    parts = {
        "reasoning": info.get("reasoning"),
        "model": info.get("text") or info.get("tool_calls"),
        "action": step.get("action"),
        "observation": step.get("observation"),
        "metadata": step.get("metadata") or None,
    }
    turn = {name: _clip(_readable(part)) for name, part in parts.items() if part is not None}
    if isinstance(reward := step.get("reward"), int | float):
        turn["reward"] = _clip(str(round(reward, 6)))
    return turn


def _readable(value: Any) -> str:
    """A line for each field, with text as it was written and not as JSON escapes it."""
    if isinstance(value, dict) and value:
        fields = ((key, each) for key, each in value.items() if (key, each) != ("metadata", {}))
        return "\n".join(f"{key}: {compact(each)}" for key, each in fields)
    return compact(value)


def _clip(text: str) -> str:
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _size(text: str) -> int:
    return len(text.encode(errors="backslashreplace"))
