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
        "For `Pool`, `run`, the trainers and an env's table, which also has a `url` or a "
        "`command`.\n`load` and `check` lack those from `acquire_timeout` on.",
        [options.EnvOptions],
    ),
    "Tasks": (
        "For `run`, `collect`, the feeders and the trainers' datasets.",
        [options.TaskOptions],
    ),
    "Play and scores": (
        "For `run`, `collect`, the feeders and the trainers.",
        [options.PlayOptions],
    ),
    "The policy": ("For a policy's table, and `run` as a dict.", [options.PolicyOptions]),
    "The model": (
        "For `ModelPolicy` and a policy's table. A `Judge` takes those up to `retry`.",
        [options.ModelOptions],
    ),
    "Runs": (
        "For `run` and sweeps. The last three are for `report` and `rescore` too.",
        [options.RunOptions, options.StorageOptions, options.GateOptions],
    ),
    "Groups": (
        "For `collect` and the feeders, in Python. The last three are for feeders alone.",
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
