"""`report`, and the object that it returns."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.figures import MAX_UNKNOWN, Figures, Success, checked_max_unknown
from ..pages.html import save_page
from ..pool.arguments import require_counts
from ..store.format import EPISODES, MANIFEST, RETRIED
from .page import report_page
from .results import Scores
from .sample import sample
from .sheets import write_episodes, write_scores
from .summary import distinct, summarise
from .tally import Reading, Tallies


@dataclass(frozen=True, kw_only=True)
class Report(Scores):
    """What `report` returns.

    `cells` are grouped by env, best first. `notes` say what a reader must not miss. A training
    job has `curves`.
    """

    _tallies: Tallies = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Every cell is `ok`."""
        return all(cell.ok for cell in self.cells)

    def to_dict(self) -> dict[str, Any]:
        """What `rollout report --json` prints."""
        fields = asdict(replace(self, _tallies={}))
        del fields["_tallies"]
        return {"ok": self.ok, **fields}

    def write_html(self, path: str | PathLike[str]) -> None:
        """Write one page that works offline. The directories are read again, for the transcripts.

        Raises `UsageError` if `path` is a directory or a run's own file, and else any `OSError`.
        """
        target = output_path(path)
        save_page(target, report_page(self, self._tallies, sample(self, self._tallies)))

    def write_csv(self, path: str | PathLike[str]) -> None:
        """Write one line for each cell. Raises as `write_html` does."""
        write_scores(output_path(path), self)

    def write_episodes_csv(self, path: str | PathLike[str]) -> None:
        """Write one line for each episode. Raises as `write_html` does."""
        write_episodes(output_path(path), self)


def figures_in(report: Report) -> list[Figures]:
    """Those behind each of its cells."""
    return [tally.figures for tally in report._tallies.values()]


def output_path(given: str | PathLike[str]) -> Path:
    path = Path(given)
    if path.resolve().name in (MANIFEST, EPISODES, RETRIED):
        raise UsageError(f"{path} is the name of a run's own data; write to another file")
    if path.is_dir():
        raise UsageError(f"{path} is a directory; give a file's name")
    return path


def report(
    *directories: str | PathLike[str],
    success_at: float = 1.0,
    k: Collection[int] = (),
    success: str | None = None,
    by: str | None = None,
    max_unknown: float = MAX_UNKNOWN,
) -> Report:
    """Score and compare the cells of one or more runs, finished or not.

    A reward of `success_at` or more is a success. `k` chooses the values for pass@k; by default
    they are the powers of two up to the number of samples, and that number. `success` names a
    metric to hold to `success_at` in place of the reward. `by` names a column of the tasks, each
    of whose values is scored in `parts`. A cell with over `max_unknown` of its episodes unknown is
    not `ok`.

    Returns a `Report`. Raises `UsageError` for a bad argument, or a directory that cannot be read.
    """
    if not directories or not all(isinstance(each, str | PathLike) for each in directories):
        raise UsageError("give one or more run directories, as in report('runs/a', 'runs/b')")
    rule = checked_success(success_at, success, by)
    if not isinstance(k, Collection):
        raise UsageError(f"k is a list of sample counts; write [{k!r}]")
    for each in k:
        require_counts(k=each)

    paths = distinct(map(Path, directories))
    readings = [Reading(each, rule, by, len(paths) > 1) for each in paths]
    for each_reading in readings:
        each_reading.go_on()
    scores, tallies = summarise(readings, rule, k, by, checked_max_unknown(max_unknown))
    return Report(**vars(scores), _tallies=tallies)


def checked_success(success_at: float, success: str | None, by: str | None) -> Success:
    if not (isinstance(success_at, int | float) and math.isfinite(success_at)):
        raise UsageError(f"success_at is {success_at!r}; use a finite number")
    if not (isinstance(success, str | None) and isinstance(by, str | None)):
        raise UsageError("success is one metric's name, and by is one column's")
    return Success(success_at, success)
