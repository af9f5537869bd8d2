"""The public surface, one line per name, member, argument list and flag, in any order.

`python -m tests.support.public_names` pins what is new, and refuses if a promise is broken.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import sys

import click
from pydantic import BaseModel

from tests.support.processes import ROOT

REGENERATE = "python -m tests.support.public_names"
CORE = ROOT / "tests/public_names.txt"
TRAINERS = ROOT / "tests/heavy/trainer_names.txt"
_OURS = ("reused_socket", "tries_left", "extra", "steps_cost", "reward_in_group")
"""Fields of an episode and a turn that our own modules pass on, and that are not promised."""
_OF_OPTIONS = "take usage given replace changed decisive"
_OUR_MEMBERS = {
    f"rollout.{owner}.{name}"
    for owner, names in {
        "CellResult": "figures",
        "Endpoint": "address is_space lifecycle secrets request_headers derive with_hub_login",
        "Episode": "written missed_files clock costs on_end on_refusal",
        "Pool": "from_settings lender starts",
        "Session": "channel",
        "SyncPool": "thread shared_settings",
        "SyncSession": "inner",
        **dict.fromkeys(
            ["ModelPolicy", "Harness"],
            "model base_url needs_schema preview share_limits copy_for_worker open_for",
        ),
        "AgentContext": "detach",
        "Judge": "identity open_for",
        "RayCluster": "open_backend",
        "Docker": "start grace advice echoes variables",
        "Command": "start grace advice echoes variables",
        "RunResult": "gate",
        "Timeouts": _OF_OPTIONS,
        "RetryPolicy": _OF_OPTIONS,
        "adapters.Dialect": (
            "recognises for_http guessing_actions known_wire is_standard saw_custom_frames"
        ),
        "trainers.gym.PoolVectorEnv": "has_masks",
        **dict.fromkeys(
            [f"trainers.{each}.Rollouts" for each in ("trl", "verl", "tinker")]
            + ["trainers.trl.ToolEnvs"],
            "connect",
        ),
    }.items()
    for name in names.split()
}


def core():
    from rollout.cli.main import main

    return [*of_modules("rollout", "rollout.adapters", "rollout.testing"), *of_command(main)]


def trainers():
    return list(of_modules(*(f"rollout.trainers.{name}" for name in ("trl", "gym", "sb3"))))


def bridge(name):
    """The file and the lines of a trainer that is tested in a venv of its own."""
    return ROOT / f"tests/heavy/{name}_names.txt", list(of_modules(f"rollout.trainers.{name}"))


def check(file, current):
    """Fails unless `file` pins exactly the `current` lines, and says which kind of change it is."""
    __tracebackhide__ = True
    pinned = _read(file)
    if found := breaks(pinned, current):
        raise AssertionError(_listed("A promise is broken. Put these back as they were:", found))
    if new := sorted(set(current) - set(pinned)):
        raise AssertionError(_listed(f"These are additions. To pin them, run `{REGENERATE}`:", new))


def regenerate(surfaces):
    """Writes each file's current lines, or nothing at all if any file would lose a promise."""
    if found := [each for file, lines in surfaces.items() for each in breaks(_read(file), lines)]:
        sys.exit(_listed("Nothing was written, because a promise is broken:", found))
    for file, lines in surfaces.items():
        new = set(lines) - set(_read(file))
        file.write_text("".join(f"{line}\n" for line in sorted(set(lines))), encoding="utf-8")
        print(f"{file.name}: {len(new)} new or extended")


def breaks(pinned, current):
    """What would stop working in a program that was written against the `pinned` lines."""
    now, found = _entries(current), []
    for name, old in _entries(pinned).items():
        if name not in now:
            found.append(f"{name} is gone")
        elif old and not now[name]:
            found.append(f"{name} can no longer be called")
        elif now[name] and not old and name.rpartition(".")[2].islower():  # so, not a class
            found.append(f"{name} was an attribute, and must now be called")
        elif old:
            found += [f"{name}: {each}" for each in _call_breaks(_parsed(old), _parsed(now[name]))]
    return found


def of_modules(*modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def of_command(command, path="rollout"):
    """A line per spelling of each flag, and one with the arguments and the required flags."""
    positional, required = [], []
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            positional.append(parameter.name + ("" if parameter.required else "="))
            positional += ["*more"] if parameter.nargs == -1 else []
        else:
            required += [parameter.name] if parameter.required else []
            yield from (f"{path} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    if required and "*more" not in positional:
        positional.append("*")
    yield f"{path}({', '.join(positional + required)})"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from of_command(command.get_command(context, name), f"{path} {name}")


def describe(path, value):
    if not inspect.isclass(value):
        yield path + (_arguments(value) if callable(value) else "")
        return
    fields = []
    if issubclass(value, BaseModel):
        fields = list(value.model_fields)
        names = [name + "=" * (not each.is_required()) for name, each in value.model_fields.items()]
        yield f"{path}({', '.join(['*', *names] if names else [])})"
    elif dataclasses.is_dataclass(value):
        fields = [each.name for each in dataclasses.fields(value)]
        # One that is all keywords is a result, which only we build: it may gain any field.
        built_by_users = not all(each.kw_only for each in dataclasses.fields(value))
        yield path + (_arguments(value.__init__) if built_by_users else "")
    elif getattr(value.__init__, "__module__", "").startswith("trl."):
        yield path  # only trl builds it, with arguments that change from release to release
    else:
        yield path + _arguments(value.__init__)
    promised = (f"{path}.{name}" for name in fields if name[0] != "_" and name not in _OURS)
    yield from (each for each in promised if each not in _OUR_MEMBERS)
    ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("rollout")]
    for name, member in {k: v for base in ours for k, v in vars(base).items()}.items():
        is_ours = name[0] == "_" or f"{path}.{name}" in _OUR_MEMBERS
        if not is_ours and name != "model_config" and name not in fields:
            method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            yield f"{path}.{name}" + (_arguments(getattr(value, name)) if method else "")


def _arguments(function):
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def _entries(lines):
    """Each name, with its argument list or an empty string."""
    return dict(re.fullmatch(r"([^(]+)(.*)", line).groups() for line in lines)


@dataclasses.dataclass
class _Call:
    positional: list[str]
    by_name: list[str]
    required: list[str]
    more_positional: bool
    more_by_name: bool


def _parsed(arguments):
    found = ast.parse(f"def f{arguments.replace('=', '=0')}: pass").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    keywords = zip(found.kwonlyargs, found.kw_defaults, strict=True)
    return _Call(
        positional=positional,
        by_name=[each.arg for each in found.args + found.kwonlyargs],
        required=positional[: len(positional) - len(found.defaults)]
        + [each.arg for each, default in keywords if default is None],
        more_positional=found.vararg is not None,
        more_by_name=found.kwarg is not None,
    )


def _call_breaks(old, new):
    for name in dict.fromkeys(old.positional + old.by_name):
        if name not in new.positional + new.by_name:
            yield f"`{name}` is gone"
        elif name in old.by_name and name not in new.by_name:
            yield f"`{name}` can no longer be passed by name"
        elif name in old.positional and name not in new.positional:
            yield f"`{name}` can no longer be passed by position"
        elif name in old.positional and old.positional.index(name) != new.positional.index(name):
            yield f"`{name}` changed its position"
    yield from (f"`{name}` is now required" for name in new.required if name not in old.required)
    if old.more_positional and not new.more_positional:
        yield "`*args` is gone"
    elif old.more_positional and len(new.positional) > len(old.positional):
        yield "`*args` changed its position"
    if old.more_by_name and not new.more_by_name:
        yield "`**kwargs` is gone"


def _read(file):
    return file.read_text(encoding="utf-8").splitlines()


def _listed(heading, lines):
    return "\n  ".join([heading, *lines])


def main():
    surfaces = {CORE: core()}
    try:
        surfaces[TRAINERS] = trainers()
    except ImportError as error:
        print(f"{TRAINERS.name} is left as it is, since it needs the trainers' extras: {error}")
    for name in ("verl", "tinker"):
        try:
            surfaces.update([bridge(name)])
        except ImportError:
            print(f"{name}_names.txt is left as it is; for that, use .venv-{name}/bin/python")
    regenerate(surfaces)


if __name__ == "__main__":
    main()
