"""`report`, and the object that it returns."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.figures import Success
from ..options import GateOptions, accepts, require_counts
from ..pages.html import save_page
from ..runs.gate import Gate
from ..store.curves import BRANCHES
from ..store.format import EPISODES, MANIFEST, RETRIED, SPENT
from .cell_statistics import RunReader, StatisticsByLabel
from .csv_files import write_episodes, write_scores
from .page import report_page
from .results import Scores
from .summary import distinct, summarise
from .transcript_sample import sample


@dataclass(frozen=True, kw_only=True)
class Report(Scores):
    """The scores and the comparisons that `report` returns.

    `cells` are grouped by env, best first, and `comparisons` are between the cells of one env.
    `notes` are warnings for the reader. `parts` are the cells split by the column `by`. A training
    job has `curves`.
    """

    breaches: list[str]
    """A message for each of the `thresholds` that is missed, and with `strict` each doubt."""
    _statistics: StatisticsByLabel = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Whether every cell is `ok`, and there are no `breaches`."""
        return all(cell.ok for cell in self.cells) and not self.breaches

    def to_dict(self) -> dict[str, Any]:
        """Return what `rollout report --json` prints."""
        fields = asdict(replace(self, _statistics={}))
        del fields["_statistics"]
        return {"ok": self.ok, **fields}

    def write_html(self, path: str | PathLike[str]) -> None:
        """Write one page that works offline. The directories are read again, for the transcripts.

        Raises `UsageError` if `path` is a directory or a run's own file, and `OSError` if it cannot
        be written.
        """
        target = output_path(path)
        save_page(target, report_page(self, self._statistics, sample(self, self._statistics)))

    def write_csv(self, path: str | PathLike[str]) -> None:
        """Write one line for each cell. Raises as `write_html` does."""
        write_scores(output_path(path), self)

    def write_episodes_csv(self, path: str | PathLike[str]) -> None:
        """Write one line for each episode. Raises as `write_html` does."""
        write_episodes(output_path(path), self)


def output_path(given: str | PathLike[str]) -> Path:
    """Return the path, or raise `UsageError` if it is a directory or a run's own file."""
    path = Path(given)
    if path.resolve().name in (MANIFEST, EPISODES, RETRIED, SPENT, BRANCHES):
        raise UsageError(f"{path} is the name of a run's own data; write to another file")
    if path.is_dir():
        raise UsageError(f"{path} is a directory; give a file's name")
    return path


@accepts(GateOptions)
def report(
    *directories: str | PathLike[str],
    success_at: float = 1.0,
    k: Collection[int] = (),
    success: str | None = None,
    by: str | None = None,
    **options: Any,
) -> Report:
    """Score and compare the cells of one or more runs, finished or not.

    Args:
        directories: The run directories.
        success_at: The lowest reward that counts as a success.
        k: The values for pass@k. By default, the number of samples and the powers of two below it.
        success: A metric to compare with `success_at` in place of the reward.
        by: A column of the tasks. Each of its values is scored apart, in `parts`.
        **options: What the report must meet to be `ok`: `thresholds`, `strict` and `max_unknown`.

    Raises:
        UsageError: An argument is invalid, or a directory cannot be read.
    """
    if not directories or not all(isinstance(each, str | PathLike) for each in directories):
        raise UsageError("give one or more run directories, as in report('runs/a', 'runs/b')")
    rule, gate = checked_success(success_at, success, by), Gate(GateOptions(**options))
    if not isinstance(k, Collection):
        raise UsageError(f"k is a list of sample counts; write [{k!r}]")
    for each in k:
        require_counts(k=each)

    paths = distinct(map(Path, directories))
    readers = [RunReader(each, rule, by, len(paths) > 1) for each in paths]
    for reader in readers:
        reader.read_new_rows()
    scores, statistics = summarise(readers, rule, k, by, gate.max_unknown)
    gate.require_known({name for cell in scores.cells for name in cell.metrics})
    gated = {f"{label} on {env}": stats for (env, label), stats in statistics.items()}
    return Report(**vars(scores), breaches=gate.breaches(gated), _statistics=statistics)


def checked_success(success_at: float, success: str | None, by: str | None) -> Success:
    """Return the rule for a success, or raise `UsageError` if an argument is invalid."""
    if not (isinstance(success_at, int | float) and math.isfinite(success_at)):
        raise UsageError(f"success_at is {success_at!r}; use a finite number")
    if not (isinstance(success, str | None) and isinstance(by, str | None)):
        raise UsageError("success is one metric's name, and by is one column's")
    return Success(success_at, success)
