"""Picks the transcripts for a page that works offline, bounded in number and in bytes."""

import hashlib
import heapq
import json
import math
from functools import cache
from typing import Any

from ..store.curves import Curve, StoredCurves
from ..store.format import Row
from .branch_drawings import curves_of
from .cell_statistics import StatisticsByLabel, result_of, task_key
from .csv_files import rows_by_cell
from .entries import Entry, disagreements
from .results import Scores
from .transcripts import Transcript

MOST_TRANSCRIPTS = 2000
MOST_BYTES = 12_000_000
MOST_BYTES_EACH = 200_000
LONGEST_TEXT = 4000
_LARGEST_IMAGE = 40_000


def sample(report: Scores, statistics: StatisticsByLabel) -> tuple[int, str]:
    """Return how many episodes were picked, and their JSON, which is safe in a script element.

    Each result of each cell gets an equal share, so rare failures are all kept. The draw depends on
    the task and not on the policy, so policies tend to be shown on the same tasks. An episode
    that has a curve goes first.
    """
    kept: list[tuple[float, tuple[int, int, int], str, Entry]] = []  # a heap, first to drop on top
    used, cutoff, curves_in = 0, math.inf, cache(StoredCurves)
    for place, row in rows_by_cell(report):
        cell = report.cells[place]
        stats, task = statistics[cell.env, cell.label], task_key(row.whole_task)
        result = result_of(row, stats.success_rule)
        draw = hashlib.blake2b(task + b"%d" % row.sample, digest_size=4).digest()
        curves = curves_in(stats.directory).of(row)
        rank = 0 if curves else int.from_bytes(draw) * stats.results[result]
        if rank > cutoff:
            continue
        entry = Entry(stats, row.task_index, row.sample, task, result, row.reward)
        text = _encode(_episode(row, entry, curves))
        heapq.heappush(kept, (-rank, (row.task_index, row.sample, place), text, entry))
        used += _size(text)
        while len(kept) > MOST_TRANSCRIPTS or used > MOST_BYTES:
            latest, _, text, _ = heapq.heappop(kept)
            used, cutoff = used - _size(text), -latest
    kept.sort(key=lambda each: each[1])
    pairs = _pairs(report, statistics, [entry for *_, entry in kept])
    episodes = ",".join(text for _, _, text, _ in kept)
    return len(kept), f'{{"episodes":[{episodes}],"pairs":{_encode(pairs)}}}'


def _pairs(report: Scores, statistics: StatisticsByLabel, entries: list[Entry]) -> list[Any]:
    """Return each comparison's cells and, where they disagree, two episodes and two means."""
    places = {id(entry): place for place, entry in enumerate(entries)}
    pairs = []
    for pair in report.comparisons:
        a, b = statistics[pair.env, pair.a], statistics[pair.env, pair.b]
        found = disagreements(a, b, entries)
        tasks = [[[places[id(each)] for each in it.episodes], it.means] for it in found]
        pairs.append([a.key, b.key, tasks])
    return pairs


def _episode(row: Row, entry: Entry, curves: list[Curve]) -> dict[str, Any]:
    """Return an episode for the page. A long one keeps only its beginning and its end."""
    sections: dict[int, Any] = {}
    transcript = Transcript(row, LONGEST_TEXT, _LARGEST_IMAGE)
    episode = entry.heading(row, LONGEST_TEXT) | {"sections": sections, "notes": transcript.notes()}
    episode |= transcript.facts() | ({"curves": curves_of(curves)} if curves else {})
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
