"""A report in the terminal."""

from collections.abc import Sequence

from rich import box
from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..pages.units import counted
from ..reports import wording as say
from ..reports.cell_statistics import merge_points
from ..reports.results import CellScore, Comparison, Curve, Scores
from ..runs.player_scores import PlayerScore
from .terminal import out, plain

_CURVE_LINES = 10
_Columns = dict[str, Sequence[RenderableType]]


def show_scores(report: Scores) -> None:
    for env in dict.fromkeys(cell.env for cell in report.cells):
        cells = [cell for cell in report.cells if cell.env == env]
        out.print(_one_line(env, "bold"), _one_line(f"(score: {say.rules(cells)})"))
        labels = [_one_line(cell.label) for cell in cells]
        if not all(_fits(table(cells, labels)) for table in (_score_table, _detail_table)):
            # Long names go above the tables, where they cannot crowd out a figure.
            keys = [Text(f"#{place}") for place in range(1, len(cells) + 1)]
            for key, label in zip(keys, labels, strict=True):
                out.print(key, label)
            labels = keys
        out.print(_score_table(cells, labels))
        for cell, label in zip(cells, labels, strict=True):
            if cell.problem:
                verdict = ": " if cell.ranked else " is not ranked: "
                out.print(Text.assemble(label, _one_line(verdict + cell.problem), style="red"))
            for name, fact in say.facts(cell).items():
                out.print(Text.assemble(label, _one_line(f", {name}: {fact}")))
            for doubt in cell.doubts:
                said = _one_line(f", {doubt.kind}: {doubt.message}")
                out.print(Text.assemble("Doubt about ", label, said, style="yellow"))
        if len((details := _detail_table(cells, labels)).columns) > 1:
            out.print("", details, sep="")
        out.print()
        if lines := _use_lines(cells, labels):
            out.print(*lines, "", sep="\n")
        for cell, label in zip(cells, labels, strict=True):
            if cell.players:
                out.print(Text.assemble(label, ", by player and seat", style="bold"))
                out.print(players_table(cell.players), "", sep="")
            if parts := say.parts_of(cell, report):
                out.print(Text.assemble(label, _one_line(f", by {report.by}"), style="bold"))
                out.print(_parts_table(parts, report.by or ""), "", sep="")
        if pairs := [pair for pair in report.comparisons if pair.env == env]:
            for pair in pairs:
                out.print(_verdict(pair))
            out.print()
    for curve in report.curves:
        out.print(_one_line(f"{say.curve_name(curve, report)}, as it trained", "bold"))
        out.print(_curve_table(curve), "", sep="")
    if report.cost is not None and len(report.cells) > 1:
        out.print(f"These episodes cost {say.dollars(report.cost)} in all.")
    if report.success:
        out.print(_one_line(f"A success is a {report.success} of {report.success_at:g} or more."))
    for note in report.notes:
        out.print(_one_line(note, "yellow"))


def players_table(players: Sequence[PlayerScore]) -> RenderableType:
    """Return each player's results, in all its seats and in each: one table, or two if narrow."""
    columns = {k: list(map(_one_line, each)) for k, each in say.player_columns(players).items()}
    names = columns.pop("player")
    if _fits(whole := _table("player", names, dict(columns))):
        return whole
    results: _Columns = {"seat": columns["seat"]}
    results |= {name: columns.pop(name) for name in ("won", "drew", "lost", "win rate")}
    return Group(_table("player", names, dict(columns)), "", _table("player", names, results))


def _fits(table: Table) -> bool:
    return out.measure(table, options=out.options.update_width(10_000)).maximum <= out.width


def _score_table(cells: Sequence[CellScore], labels: Sequence[Text]) -> Table:
    marks = ["?" * bool(cell.doubts and cell.scored and cell.ok) for cell in cells]
    columns: _Columns = {
        "mean": [
            Text(say.headline(c) + mark, "bold") for c, mark in zip(cells, marks, strict=True)
        ],
        "95% interval": [say.interval(cell) for cell in cells],
        "success": [say.success(cell) for cell in cells],
    }
    if not any(cell.ok for cell in cells):
        del columns["95% interval"]  # no cell has one, and the ranges need the room
    for k in say.shown_ks((cell for cell in cells if cell.ok), 1):
        columns[f"pass@{k}"] = [say.percent(c.pass_at.get(k) if c.ok else None) for c in cells]
    columns["scored"] = [f"{cell.scored:,}" for cell in cells]
    causes = [say.listed_counts(cell.unscored).replace(", ", "\n") for cell in cells]
    columns["no score"] = [Text(each, "red") if each else "0" for each in causes]
    table = _table("policy", labels, columns)
    table.columns[-1].justify = "left"
    return table


def _detail_table(cells: Sequence[CellScore], labels: Sequence[Text]) -> Table:
    """Return the table of metrics, steps, times and tokens, without any column that is empty."""
    columns = {
        **_metric_columns(cells),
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
    shown: _Columns = {name: it for name, it in columns.items() if set(it) - {say.NOTHING, "0"}}
    return _table("policy", labels, shown)


def _use_lines(cells: Sequence[CellScore], labels: Sequence[Text]) -> list[Text]:
    """Return a line on what each cell used, and then one on what limited each."""
    used, limited = list[Text](), list[Text]()
    for cell, label in zip(cells, labels, strict=True):
        said = say.use(cell)
        if limit := said.pop("limited by", None):
            limited.append(Text.assemble(label, _one_line(f" was limited by {limit}"), style="dim"))
        if said:
            text = "; ".join(f"{name} {each}" for name, each in said.items())
            used.append(Text.assemble(label, _one_line(f": {text}")))
    return used + limited


def _metric_columns(cells: Sequence[CellScore]) -> dict[str, list[str]]:
    return {
        f"mean {name}": [say.metric(cell, name) for cell in cells]
        for name in say.metric_names(cells)
    }


def _parts_table(parts: Sequence[CellScore], column: str) -> Table:
    columns: _Columns = {
        "mean": [say.headline(part) for part in parts],
        "95% interval": [say.interval(part) for part in parts],
        "success": [say.success(part) for part in parts],
        **_metric_columns(parts),
        "scored": [say.scored(part) for part in parts],
    }
    return _table(column, [_one_line(part.part or "") for part in parts], columns)


def _curve_table(curve: Curve) -> Table:
    points = merge_points(curve.points, _CURVE_LINES)
    low, high = min(0, *(each.mean for each in points)), max(0, *(each.mean for each in points))
    bars = (sorted([-low, each.mean - low]) for each in points)
    columns: _Columns = {
        "episodes": [f"{each.episodes:,}" for each in points],
        f"mean {curve.metric or ''}".strip(): [say.number(each.mean) for each in points],
        "": [Bar(high - low or 1, start, end, width=20, color="blue") for start, end in bars],
    }
    return _table(curve.over, [Text(say.point_range(each)) for each in points], columns)


def _verdict(pair: Comparison) -> Text:
    interval = f" ({say.span(pair.interval, '+')})" if pair.interval else ""
    return Text.assemble(
        _one_line(f"{pair.a} vs {pair.b}: "),
        _one_line(say.verdict(pair), "green" if pair.better else "yellow"),
        f"\n  {say.number(pair.difference, '+')}{interval} on {counted(pair.tasks, 'task')}, "
        + ("with no p-value" if pair.withheld else f"p {say.p_value(pair.adjusted_p_value)}"),
    )


def _table(first: str, labels: Sequence[Text], columns: _Columns) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(_one_line(first), overflow="fold")
    for name in columns:
        table.add_column(_one_line(name), justify="right", overflow="fold")
    for line in zip(labels, *columns.values(), strict=True):
        table.add_row(*line)
    return table


def _one_line(text: str, style: str = "") -> Text:
    """Return a name as inert text that cannot start a line of its own."""
    return plain(text.replace("\n", "\\n"), style)
