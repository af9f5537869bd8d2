"""A check of a trainer's keywords, for the tests that run where that trainer is installed."""

import inspect

from rollout.options import EnvOptions, ModelOptions, PlayOptions, TaskOptions


def assert_has_every_keyword(bridge):
    """Each option is in its signature with the usual default, unless it is refused by name."""
    taken = inspect.signature(bridge).parameters
    fields = ModelOptions.model_fields | PlayOptions.model_fields | EnvOptions.model_fields
    wanted = {k: each.default for k, each in fields.items() if k not in bridge._unsupported}
    if "tokenizer" in taken:  # Tinker's service does not say how long its context is
        wanted["context_tokens"] = 32_768
    assert {name: taken[name].default for name in wanted if name in taken} == wanted
    assert {"out", "keep", "size", "task"} <= taken.keys()
    of_dataset = inspect.signature(bridge.dataset).parameters
    assert TaskOptions.model_fields.keys() - of_dataset.keys() == {"split"}
