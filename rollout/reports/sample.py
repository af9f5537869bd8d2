"""The episodes on a page that stands alone: a sample that is bounded in number and in bytes."""

import hashlib
import heapq
import json
import math
from typing import Any

from ..runs.format import Row
from .entries import Entry, cell_key, disagreements, episode_id
from .results import Scores
from .sheets import rows_by_cell
from .tally import CellTally, result_of, task_key
from .transcripts import Transcript, heading

MOST_TRANSCRIPTS = 2000
MOST_BYTES = 12_000_000
MOST_BYTES_EACH = 200_000
LONGEST_TEXT = 4000
_LARGEST_IMAGE = 40_000


def sample(report: Scores, tallies: list[CellTally], several: bool) -> tuple[int, str]:
    """How many, and the page's data as JSON that is safe inside a script element.

    Each result of each cell gets an equal share, so rare failures are all kept. The draw depends on
    the task and not on the policy, so policies tend to be shown on the same tasks.
    """
    kept: list[tuple[float, tuple[int, int, int], str, Entry]] = []  # a heap, the next to go on top
    used, cutoff = 0, math.inf
    for place, row in rows_by_cell(report):
        tally, task = tallies[place], task_key(row.whole_task)
        result = result_of(row, tally.success)
        draw = hashlib.blake2b(task + b"%d" % row.sample, digest_size=4).digest()
        turn = int.from_bytes(draw) * tally.results[result]
        if turn > cutoff:
            continue
        entry = Entry(tally, row.task_index, row.sample, task, result, row.reward)
        text = _encode(_episode(row, entry, several))
        heapq.heappush(kept, (-turn, (row.task_index, row.sample, place), text, entry))
        used += _size(text)
        while len(kept) > MOST_TRANSCRIPTS or used > MOST_BYTES:
            latest, _, text, _ = heapq.heappop(kept)
            used, cutoff = used - _size(text), -latest
    kept.sort(key=lambda each: each[1])
    pairs = _pairs(report, tallies, [entry for *_, entry in kept], several)
    episodes = ",".join(text for _, _, text, _ in kept)
    return len(kept), f'{{"episodes":[{episodes}],"pairs":{_encode(pairs)}}}'


def _pairs(
    report: Scores, tallies: list[CellTally], entries: list[Entry], several: bool
) -> list[Any]:
    """Each has two cells, and for each task two places among the episodes and two means."""
    named = {(cell.env, cell.label): each for cell, each in zip(report.cells, tallies, strict=True)}
    places = {id(entry): place for place, entry in enumerate(entries)}
    pairs = []
    for pair in report.comparisons:
        a, b = named[pair.env, pair.a], named[pair.env, pair.b]
        found = disagreements(a, b, entries)
        tasks = [[[places[id(each)] for each in it.episodes], it.means] for it in found]
        pairs.append([cell_key(a, several), cell_key(b, several), tasks])
    return pairs


def _episode(row: Row, entry: Entry, several: bool) -> dict[str, Any]:
    """A long one keeps its beginning and its end."""
    sections: dict[int, Any] = {}
    episode = {
        "id": episode_id(entry, several),
        "cell": cell_key(entry.tally, several),
        **heading(row, entry.result, LONGEST_TEXT),
        "sections": sections,
    }
    transcript = Transcript(row, LONGEST_TEXT, _LARGEST_IMAGE)
    room, numbers = MOST_BYTES_EACH - _size(_encode(episode)), transcript.numbers
    for taken in range(len(numbers)):
        number = numbers[-1 - taken // 2 if taken % 2 else taken // 2]
        section = transcript.section(number)
        room -= _size(_encode({number: section}))
        if room < 0:
            break
        sections[number] = section
    return episode


def _encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _size(text: str) -> int:
    return len(text.encode(errors="backslashreplace"))
