"""The reference's tables of options. `python -m tests.support.option_tables` rewrites them."""

import re
from typing import Literal, get_args, get_origin

from rollout import options
from rollout.cli.flags import flag_for
from tests.support.processes import ROOT

REFERENCE = ROOT / "docs/reference.md"
REGENERATE = "python -m tests.support.option_tables"

_INTRO = """\
Each option is a keyword in Python, a key in a sweep file, and a flag with dashes for underscores.
The tables give a flag only where it has another name. `--help` shows a command's common flags, and
`--help-all` every one."""
_TABLES = {
    "The env": (
        "`Pool`, `run`, the trainers and a sweep's `[envs.NAME]` take these.\n"
        "`load` and `check` take those above `acquire_timeout`.",
        [options.EnvOptions],
    ),
    "Tasks": (
        "Runs, `collect`, the feeders and the trainers' datasets take these.",
        [options.TaskOptions],
    ),
    "Play and scores": (
        "Runs, `collect`, the feeders and the trainers take these.",
        [options.PlayOptions],
    ),
    "The policy": (
        "These go in a sweep's `[policies.NAME]`, or in a dict given to `run` as its policy.",
        [options.PolicyOptions],
    ),
    "The model": (
        "`ModelPolicy` and a sweep's `[policies.NAME]` take these. A `Judge` takes those down to "
        "`retry`,\nbut for `logprobs` and `token_ids`. The [trainers](trainers.md) take those that "
        "concern prompts and actions.",
        [options.ModelOptions],
    ),
    "Runs": (
        "Runs and sweeps take these. `report` and `rescore` take the last three.",
        [options.RunOptions, options.StorageOptions, options.GateOptions],
    ),
    "Branches": (
        "`branch` takes these, and those of the env and the scores. Its command takes those of\n"
        "the policy and the model too.",
        [options.BranchOptions],
    ),
    "Groups": (
        "`collect` and the feeders take these in Python. The last four are only for feeders.",
        [options.GroupOptions, options.FeederOptions],
    ),
}
_SECTION = re.compile(r"^## Options\n.*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)


def current_page():
    """Return the reference as it should be."""
    parts = ["## Options", _INTRO]
    for heading, (who, models) in _TABLES.items():
        rows = [_row(model, name) for model in models for name in _own_fields(model)]
        table = "\n".join(["| option | default | meaning |", "|---|---|---|", *rows])
        parts += [f"### {heading}", who, table]
    page = REFERENCE.read_text(encoding="utf-8")
    return _SECTION.sub(lambda _: "\n\n".join(parts) + "\n\n", page).rstrip() + "\n"


def _own_fields(model):
    inherited = options.TaskOptions.model_fields | options.PlayOptions.model_fields
    return [k for k in model.model_fields if model is not options.RunOptions or k not in inherited]


def _row(model, name):
    field, flag = model.model_fields[name], flag_for(model, name)
    names = f"`{name}`" + f", `{flag}`" * (flag not in ("", "--" + name.replace("_", "-")))
    default = field.default
    if isinstance(default, options.Options):
        default = ", ".join(f"{key}={value:g}" for key, value in default.given().items())
    shown = "" if default in (None, "", (), {}) else f"`{default}`".replace(".0`", "`")
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [each for kind in kinds if get_origin(kind) is Literal for each in get_args(kind)]
    meaning = field.description + f" One of `{'`, `'.join(choices)}`." * bool(choices)
    return f"| {names} | {shown} | {meaning}{' No flag.' * (not flag)} |"


if __name__ == "__main__":
    REFERENCE.write_text(current_page(), encoding="utf-8")
