import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("trl", "trl"),
        ("verl", "verl"),
        ("tinker", "tinker_cookbook"),
        ("gym", "gymnasium"),
        ("sb3", "stable_baselines3"),
    ],
)
def test_a_missing_library_names_the_extra(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"rollout.trainers.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        importlib.import_module(f"rollout.trainers.{extra}")
