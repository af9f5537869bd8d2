"""The viewer's index of run directories, which follows them as they are written."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.figures import Success
from ..store.curves import StoredCurves
from ..store.format import EPISODES, Row
from ..store.reader import read_lines, read_manifest
from .branch_drawings import curves_of, tree_of
from .cell_statistics import CellStatistics, RunReader, result_of
from .entries import Disagreement, Entry, disagreements
from .page import report_page
from .summary import distinct, summarise
from .transcripts import Transcript

_PAGE_SIZE = 20
_SEARCH_SECONDS = 0.5  # for one request, after which the page asks it to go on
_LONGEST_TEXT = 1_000_000
_BETWEEN_WORDS = r"""[\s"':=,{}\[\]\\]"""  # the page's script has the same pattern
_ID = re.compile(r"(?:(?P<cell>.*):)?(?P<task>\d{1,19})(?:\.(?P<sample>\d{1,19}))?", re.DOTALL)

Item = tuple[Sequence[Entry], Sequence[float]]


class EpisodeIndex:
    """Keeps a few numbers for each episode, and reads its row again when it is asked for."""

    def __init__(self, directories: Iterable[Path], success: Success, by: str | None) -> None:
        self.revision = 0
        self._directories = distinct(directories)
        self._success, self._by = success, by
        self._readers: dict[Path, tuple[RunReader, int | None]] = {}
        self._entries: list[Entry] = []
        self._curves: dict[Path, StoredCurves] = {}
        self._page: str | None = None
        self._pairs: dict[tuple[CellStatistics, CellStatistics], list[Disagreement]] = {}
        self.update()

    def update(self) -> int:
        """Read what is new, and return the `revision`. A file that was replaced is read afresh."""
        for directory in self._directories:
            file, size = None, 0
            with suppress(OSError):
                file, size = (found := (directory / EPISODES).stat()).st_ino, found.st_size
            reader, known = self._readers.get(directory, (None, None))
            is_same = reader and known == file and reader.position <= size
            if not (reader and is_same and reader.manifest == read_manifest(directory)):
                reader = RunReader(directory, self._success, self._by, len(self._directories) > 1)
                self._readers[directory] = reader, file
                self._entries = [e for e in self._entries if e.stats.directory != directory]
                self._invalidate()
            if reader.position < size:
                reader.read_new_rows(self._add_entry)
            if directory not in self._curves or self._curves[directory].is_stale:
                self._curves[directory] = StoredCurves(directory)
                self.revision += 1
        return self.revision

    def page(self) -> str:
        """Return the report's HTML page, as of the latest rows."""
        self.update()
        if self._page is None:
            readers = (reader for reader, _ in self._readers.values())
            scores, statistics = summarise(readers, self._success, (), self._by)
            self._page = report_page(scores, statistics, revision=self.revision)
        return self._page

    def listing(self, asked: Mapping[str, str], start: int) -> dict[str, Any]:
        """Return one page of the episodes that match the query `asked`, newest first.

        `start` is 0 for the first page, and then the `next` of the page before. That counts from
        the oldest episode, so new episodes do not shift it.
        """
        items = self._items(asked)
        pattern = _pattern(asked.get("q", ""))
        left, found, began = min(start or len(items), len(items)), list[Item](), monotonic()
        while left and len(found) < _PAGE_SIZE and monotonic() - began < _SEARCH_SECONDS:
            left -= 1
            if pattern is None or any(self._matches(each, pattern) for each in items[left][0]):
                found.append(items[left])
        wanted = None if start else self._entry(asked.get("episode", ""))
        opened = (it for it in items if it[0][0] is wanted)
        return {
            "items": list(map(self._headings, found)),
            "next": left,
            "total": None if pattern else len(items),
            "open": wanted and self._headings(next(opened, ((wanted,), ()))),
        }

    def episode(self, name: str) -> dict[str, Any]:
        """Return the transcript of `CELL:TASK.SAMPLE`, or raise `UsageError` if there is none."""
        if (entry := self._entry(name)) is None:
            example = f", such as {self._entries[0].id}" if self._entries else ""
            raise UsageError(
                f"no one episode is called {name[:200]!r}; give CELL:TASK.SAMPLE{example}. With "
                "one cell, TASK will do"
            )
        row = self._row(entry)
        transcript = Transcript(row, _LONGEST_TEXT, float("inf"))
        sections = {number: transcript.section(number) for number in transcript.numbers}
        shown = {"sections": sections, "notes": transcript.notes(), "files": row.files}
        curves = curves_of(self._curves[entry.stats.directory].of(row))
        drawn = {"curves": curves, "tree": tree_of(self._group_of(entry))}
        more = transcript.facts() | {name: each for name, each in drawn.items() if each}
        return entry.heading(row, _LONGEST_TEXT) | shown | more

    def _group_of(self, entry: Entry) -> list[tuple[Entry, Row]]:
        """Return the members of the episode's training group. A run has no groups."""
        stats, number = entry.stats, entry.task_index
        own = (each for each in self._entries if each.task_index == number and each.stats is stats)
        return [] if stats.cell.episodes else [(each, self._row(each)) for each in own]

    def _add_entry(self, stats: CellStatistics, row: Row, position: int) -> None:
        result, task = result_of(row, stats.success_rule), stats.latest_task
        entry = Entry(stats, row.task_index, row.sample, task, result, row.reward, position)
        self._entries.append(entry)
        self._invalidate()

    def _invalidate(self) -> None:
        self.revision += 1
        self._page, self._pairs = None, {}

    def _cells(self) -> dict[str, CellStatistics]:
        return {it.key: it for each, _ in self._readers.values() for it in each.cells.values()}

    def _entry(self, name: str) -> Entry | None:
        if not (parts := _ID.fullmatch(name)):
            return None
        cells = self._cells()
        only = next(iter(cells)) if len(cells) == 1 else ""
        stats = cells.get(parts["cell"] or only)
        task, sample = int(parts["task"]), int(parts["sample"] or 0)
        found = (e for e in self._entries if e.task_index == task and e.sample == sample)
        return next((each for each in found if each.stats is stats), None)

    def _items(self, asked: Mapping[str, str]) -> list[Item]:
        """Return the episodes or the pairs that the filters select, in reverse order of display."""
        cells, result = self._cells(), asked.get("result")
        cell, other = (cells.get(asked.get(key, "")) for key in ("cell", "versus"))
        if (asked.get("cell") and not cell) or (asked.get("versus") and not (cell and other)):
            return []
        if cell and other:
            if (cell, other) not in self._pairs:
                self._pairs[cell, other] = disagreements(cell, other, self._entries)[::-1]
            found = self._pairs[cell, other]
            return [it for it in found if not result or result in (e.result for e in it.episodes)]
        return [
            ((each,), ())
            for each in self._entries
            if (cell is None or each.stats is cell) and (not result or each.result == result)
        ]

    def _matches(self, entry: Entry, pattern: re.Pattern[str]) -> bool:
        with (entry.stats.directory / EPISODES).open("rb") as file:
            file.seek(entry.position)
            text = file.readline().decode("utf-8-sig", errors="replace")
        if "\\u" in text:
            with suppress(ValueError):
                text = json.dumps(json.loads(text), ensure_ascii=False)
        if pattern.search(entry.result):
            return True
        # The line is quick to search, but also has the names of the stored fields.
        return bool(pattern.search(text)) and any(
            map(pattern.search, self._searchable_texts(entry))
        )

    def _searchable_texts(self, entry: Entry) -> Iterator[str]:
        """Yield the texts of an episode that a search looks in."""
        heading = entry.heading(row := self._row(entry), _LONGEST_TEXT)
        yield from (heading[key] for key in ("outcome", "task", "error"))
        for file in row.files["entries"] if row.files else ():
            yield from (file["name"], file.get("text", ""))
        yield from row.reasons.values()
        transcript = Transcript(row, _LONGEST_TEXT, 0)
        for number in transcript.numbers:
            yield from (
                text for kind, text in transcript.section(number)["parts"] if kind != "note"
            )

    def _row(self, entry: Entry) -> Row:
        with suppress(UsageError):
            row, _ = next(read_lines(entry.stats.directory, entry.position), (None, b""))
            wanted = entry.stats.cell.id, entry.task_index, entry.sample
            if row and (row.cell, row.task_index, row.sample) == wanted:
                return row
        self._readers.pop(entry.stats.directory, None)
        raise UsageError(f"{entry.stats.directory} has been changed; try again")

    def _headings(self, item: Item) -> dict[str, Any]:
        entries, means = item
        return {"episodes": list(map(self._heading, entries)), "means": means}

    def _heading(self, entry: Entry) -> dict[str, Any]:
        heading = entry.heading(row := self._row(entry), 400)
        return heading | {"has_curve": bool(self._curves[entry.stats.directory].of(row))}


def _pattern(query: str) -> re.Pattern[str] | None:
    """Compile a search for the query's words in order, with any punctuation between them."""
    if not (words := [each for each in re.split(_BETWEEN_WORDS, query[:500]) if each]):
        return None
    between = rf"(?:\\[nrt]|{_BETWEEN_WORDS})++"
    whole = r"(?!\d)" * words[-1][-1].isdigit()
    return re.compile(between.join(map(re.escape, words)) + whole, re.IGNORECASE)
