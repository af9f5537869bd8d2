"""What is pinned here is promised. A line may gain optional arguments, and must never go."""

import rollout
from tests.support.processes import ROOT
from tests.support.public_names import of_commands, of_modules, pinned


def test_the_public_surface_is_the_pinned_one():
    modules = of_modules("rollout", "rollout.adapters", "rollout.testing")
    assert [*modules, *of_commands()] == pinned("public_names.txt")


def test_the_reference_lists_every_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in rollout.__all__ if f"`{name}`" not in reference] == []
