"""How the benchmarks print."""

from collections.abc import Iterable, Sequence


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def at_least(value: float, target: float) -> str:
    return f"{target:g}x or more: {'met' if value >= target else 'MISSED'}"


def at_most(value: float, target: float, unit: str = "x") -> str:
    return f"{target:g}{unit} or less: {'met' if value <= target else 'MISSED'}"
