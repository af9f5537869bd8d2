"""The check that groups are large enough for the options that compare their episodes."""

from rollout_transports.errors import UsageError

from ..options import GroupOptions


def require_comparable(options: GroupOptions, size: int, fix: str = "raise group_size") -> None:
    """Raise `UsageError` if groups of `size` have nothing to compare. `fix` says what to set."""
    for name in ("tree", "credit", "group_score"):
        if size < 2 and getattr(options, name) is not None:
            raise UsageError(f"{name} compares the episodes of a group; {fix}")
