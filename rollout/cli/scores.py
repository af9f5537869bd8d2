"""A report in the terminal."""

from collections.abc import Sequence

from rich import box
from rich.bar import Bar
from rich.table import Table
from rich.text import Text

from ..pages.units import counted
from ..reports import wording as say
from ..reports.curves import merged
from ..reports.results import CellScore, Comparison, Curve, Scores
from .terminal import out, plain

_CURVE_LINES = 10


def show_scores(report: Scores) -> None:
    for env in dict.fromkeys(cell.env for cell in report.cells):
        cells = [cell for cell in report.cells if cell.env == env]
        out.print(_name(env, "bold"), _name(f"(score: {say.rules(cells)})"))
        labels = [_name(cell.label) for cell in cells]
        if not all(_fits(table(cells, labels)) for table in (_scores, _costs)):
            # Long names go above the tables, where they cannot crowd out a figure.
            keys = [Text(f"#{place}") for place in range(1, len(cells) + 1)]
            for key, label in zip(keys, labels, strict=True):
                out.print(key, label)
            labels = keys
        out.print(_scores(cells, labels))
        for cell, label in zip(cells, labels, strict=True):
            if cell.problem:
                verdict = ": " if cell.ranked else " is not ranked: "
                out.print(Text.assemble(label, _name(verdict + cell.problem), style="red"))
            for name, fact in say.facts(cell).items():
                out.print(Text.assemble(label, _name(f", {name}: {fact}")))
            for doubt in cell.doubts:
                said = _name(f", {doubt.kind}: {doubt.message}")
                out.print(Text.assemble("Doubt about ", label, said, style="yellow"))
        if len((costs := _costs(cells, labels)).columns) > 1:
            out.print("", costs, sep="")
        out.print()
        for cell, label in zip(cells, labels, strict=True):
            if parts := say.parts_of(cell, report):
                out.print(Text.assemble(label, _name(f", by {report.by}"), style="bold"))
                out.print(_by(parts, report.by or ""), "", sep="")
        if pairs := [pair for pair in report.comparisons if pair.env == env]:
            for pair in pairs:
                out.print(_verdict(pair))
            out.print()
    for curve in report.curves:
        out.print(_name(f"{say.curve_name(curve, report)}, as it trained", "bold"))
        out.print(_curve(curve), "", sep="")
    if report.success:
        out.print(_name(f"A success is a {report.success} of {report.success_at:g} or more."))
    for note in report.notes:
        out.print(_name(note, "yellow"))


def _fits(table: Table) -> bool:
    return out.measure(table, options=out.options.update_width(10_000)).maximum <= out.width


def _scores(cells: Sequence[CellScore], labels: Sequence[Text]) -> Table:
    ks = say.shown_ks(cells, 1)
    table = _table("mean", "95% interval", "success", *(f"pass@{k}" for k in ks), "scored")
    table.add_column("no score", overflow="fold")
    for cell, label in zip(cells, labels, strict=True):
        table.add_row(
            label,
            Text(say.headline(cell) + "?" * bool(cell.doubts and cell.scored and cell.ok), "bold"),
            say.interval(cell),
            say.success(cell),
            *(say.percent(cell.pass_at.get(k) if cell.ok else None) for k in ks),
            f"{cell.scored:,}",
            Text(say.tallied(cell.unscored).replace(", ", "\n"), "red") if cell.unscored else "0",
        )
    return table


def _costs(cells: Sequence[CellScore], labels: Sequence[Text]) -> Table:
    """A column that would be empty for every cell is left out."""
    columns = {
        **_metrics(cells),
        "starts": [say.starts(cell) for cell in cells],
        "steps": [say.steps(cell) for cell in cells],
        "time p50": [say.duration(cell.seconds_p50) for cell in cells],
        "p95": [say.duration(cell.seconds_p95) for cell in cells],
        "tokens in": [say.tokens(cell.prompt_tokens) for cell in cells],
        "out": [say.tokens(cell.completion_tokens) for cell in cells],
        "forfeited": [f"{cell.forfeited:,}" for cell in cells],
        "tool errors": [f"{cell.tool_errors:,}" for cell in cells],
        "missing": [f"{cell.owed:,}" for cell in cells],
    }
    columns = {name: each for name, each in columns.items() if set(each) - {say.NOTHING, "0"}}
    table = _table(*columns)
    for line in zip(labels, *columns.values(), strict=True):
        table.add_row(*line)
    return table


def _metrics(cells: Sequence[CellScore]) -> dict[str, list[str]]:
    return {
        f"mean {name}": [say.number(cell.metrics.get(name)) for cell in cells]
        for name in say.metric_names(cells)
    }


def _by(parts: Sequence[CellScore], column: str) -> Table:
    columns = {
        "mean": [say.headline(part) for part in parts],
        "95% interval": [say.interval(part) for part in parts],
        "success": [say.success(part) for part in parts],
        **_metrics(parts),
        "scored": [say.scored(part) for part in parts],
    }
    table = _table(*columns, first=column)
    for line in zip((_name(part.part or "") for part in parts), *columns.values(), strict=True):
        table.add_row(*line)
    return table


def _curve(curve: Curve) -> Table:
    points = merged(curve.points, _CURVE_LINES)
    low, high = min(0, *(each.mean for each in points)), max(0, *(each.mean for each in points))
    table = _table("episodes", "mean", first=curve.over)
    table.add_column(width=20)
    for point in points:
        bar = Bar(high - low or 1, *sorted([-low, point.mean - low]), color="blue")
        table.add_row(say.stretch(point), f"{point.episodes:,}", say.number(point.mean), bar)
    return table


def _verdict(pair: Comparison) -> Text:
    interval = f" ({say.span(pair.interval, '+')})" if pair.interval else ""
    return Text.assemble(
        _name(f"{pair.a} vs {pair.b}: "),
        _name(say.verdict(pair), "green" if pair.better else "yellow"),
        f"\n  {say.number(pair.difference, '+')}{interval} on {counted(pair.tasks, 'task')}, "
        + ("with no p-value" if pair.withheld else f"p {say.p_value(pair.adjusted_p_value)}"),
    )


def _table(*figures: str, first: str = "policy") -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(_name(first), overflow="fold")
    for name in figures:
        table.add_column(_name(name), justify="right", overflow="fold")
    return table


def _name(text: str, style: str = "") -> Text:
    return plain(text.replace("\n", "\\n"), style)  # a name must not start a line of its own
