"""The options that say how groups are collected for training."""

from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator

from .base import ABOVE_ZERO, Count, Integer, Options, Whole, option, real
from .tree import Tree


class GroupOptions(Options, frozen=True):
    """How `collect` and the feeders make groups, and where they record them."""

    group_size: Count = option(1, "Episodes of each task. They share a seed.")
    drop_uniform: bool = option(False, "Leave out groups whose rewards are all equal.")
    tree: Tree | None = option(None, "Play each group as one `Tree`, with credit for each step.")
    credit: Literal["states"] | None = option(
        None, "Give each step credit from the group's equal states, with no forks."
    )
    group_score: Any = option(
        None,
        "Scores a group's episodes against each other: a function of them, or a `Judge`.",
        secret=True,
    )
    out: str | PathLike[str] | None = option(
        None, "A run directory to add the groups to, dropped ones too."
    )
    keep: Annotated[float, real(ABOVE_ZERO, 1, "SHARE", "a share over 0 and up to 1")] = option(
        1.0, "The share of the groups that are stored there, drawn at random."
    )

    @field_validator("tree", mode="before")
    @classmethod
    def _require_a_tree(cls, tree: Any) -> Any:
        if not (tree is None or isinstance(tree, Tree)):
            raise ValueError("tree is a Tree, such as rollout.Tree(at=[2, 5])")
        return tree

    @property
    def credits_steps(self) -> bool:
        """Whether the steps of one episode may have different advantages."""
        return bool(self.tree or self.credit)

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.drop_uniform and self.group_size == 1:
            raise ValueError("drop_uniform would drop every group of one; raise group_size")
        if self.tree and self.credit:
            raise ValueError("a tree gives each step its credit already; leave out credit or tree")
        if self.out is None and self.keep < 1:
            raise ValueError("keep is the share of the groups that are stored, so it needs out")
        return self


class FeederOptions(Options, frozen=True):
    """How far a feeder plays ahead of its trainer."""

    max_staleness: Whole = option(
        1, "The most versions old that a group may be when it is taken, but see stale_turns."
    )
    stale_turns: Literal["keep", "mask", "wait"] | None = option(
        None,
        "Whether a long group plays on past max_staleness, with its old turns kept or masked, or "
        "is waited for. By default keep, but wait if max_staleness or oversample is given.",
    )
    oversample: Whole = option(0, "Play this many more groups, and put the stragglers back.")
    version: Integer = option(0, "The number of the first weights.")

    @property
    def waits(self) -> bool:
        """Whether no group may be older than `max_staleness` when it is taken."""
        if self.stale_turns is None:
            return "max_staleness" in self.model_fields_set or self.oversample > 0
        return self.stale_turns == "wait" or self.max_staleness == 0

    @property
    def masks(self) -> bool:
        return self.stale_turns == "mask"

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.oversample and not self.waits:
            raise ValueError(
                f"oversample cuts long groups, and stale_turns={self.stale_turns!r} lets them play "
                "on; leave out one of the two"
            )
        return self
