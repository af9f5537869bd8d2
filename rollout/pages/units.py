"""Formats durations, percentages and counts for people to read."""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"
    return f"{seconds * 1000:.3g} ms" if seconds >= 0.001 else f"{round(seconds * 1000, 2):g} ms"


def percent(share: float | None) -> str:
    """Format a share as a percentage that reads 0% or 100% only if it is exactly that."""
    if share is None:
        return "-"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def counted(count: float, noun: str) -> str:
    """Return the count with its noun, such as "1 step" or "1,200 steps"."""
    return f"{count:,.15g} {noun}{'' if count == 1 else 's'}"
