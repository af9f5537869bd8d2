"""The public surface, one line per name, member, argument list and flag."""

import dataclasses
import importlib
import inspect

import click
from pydantic import BaseModel

from rollout.cli.main import main
from tests.support.processes import ROOT


def pinned(file):
    return (ROOT / "tests" / file).read_text(encoding="utf-8").splitlines()


def of_modules(*modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))


def of_commands():
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            yield " ".join(["rollout", name, *parameter.opts, *parameter.secondary_opts])


def _describe(path, value):
    if not inspect.isclass(value):
        yield path + _arguments(value)
        return
    if issubclass(value, BaseModel):
        yield from (f"{path}.{name}" for name in value.model_fields)
    elif dataclasses.is_dataclass(value):
        names = (each.name for each in dataclasses.fields(value))
        yield from (f"{path}.{name}" for name in names if name[0] != "_")
    else:
        yield path + _arguments(value.__init__)
    ours = [base for base in reversed(value.__mro__) if base.__module__.startswith("rollout")]
    for name, member in {k: v for base in ours for k, v in vars(base).items()}.items():
        if (
            name[0] == "_"
            or name == "model_config"
            or name in getattr(value, "__dataclass_fields__", ())
        ):
            continue
        method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        yield f"{path}.{name}" + (_arguments(getattr(value, name)) if method else "")


def _arguments(function):
    signature = inspect.signature(function)
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")
