"""Derives pool settings from a check's findings, and formats them as code and as flags."""

import shlex
from typing import Any

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.client import ClientAdapter
from rollout_envs.adapters.registry import find_adapter
from rollout_transports.wire.shape import Wire, stated

from .findings import CheckReport


def settings_for(
    report: CheckReport,
    adapter: Adapter,
    name: str | None,
    transport: str | None,
    wire: Wire | None = None,
) -> dict[str, Any]:
    """Return the pool options that suit the env, leaving out those whose default suits it."""
    resume = None
    if not report.replayable:
        resume = "attach" if report.attach and never_replays(adapter) else "off"
    settings = {
        "size": 1 if report.isolated is False else report.capacity or report.sessions_opened or 1,
        "adapter": name,
        "volatile": sorted(set(report.volatile) - set(type(adapter).volatile)) or None,
        "transport": None if transport == "ws" else transport,
        "wire": (wire and stated(wire)) or None,
        "resume": resume,
        "reuse": False if report.clean_reset is False else None,
    }
    return {key: value for key, value in settings.items() if value is not None}


def never_replays(adapter: Adapter) -> bool:
    """Return whether the adapter forbids replay, which a pool otherwise tries if attaching fails.

    Its class must forbid it too, since pasted settings build a new instance.
    """
    return not (adapter.replayable or type(adapter).replayable)


def as_python(report: CheckReport) -> str:
    """Return Python source that builds a pool with the advised settings."""
    settings = dict(report.settings)
    name, volatile = settings.pop("adapter", None), settings.pop("volatile", None)
    imports = {"rollout": {"Pool"}}
    arguments = [repr(report.endpoint), *(f"{key}={value!r}" for key, value in settings.items())]
    if report.endpoint.startswith("command:"):  # a command may hold secrets, so it is left out
        imports["rollout"].add("Command")
        arguments[0] = "Command(...)"
    if volatile:
        adapter = find_adapter(name)
        classes = [type(adapter)]
        if isinstance(adapter, ClientAdapter):
            classes.append(
                adapter.client if isinstance(adapter.client, type) else type(adapter.client)
            )
        for cls in classes:
            imports.setdefault(_public_module(cls), set()).add(cls.__name__)
        inner = ", ".join([*(cls.__name__ for cls in classes[1:]), f"volatile={volatile!r}"])
        arguments.append(f"adapter={classes[0].__name__}({inner})")
    elif name:
        arguments.append(f"adapter={name!r}")
    lines = [f"from {module} import {', '.join(sorted(imports[module]))}" for module in imports]
    lines.append(f"pool = Pool({', '.join(arguments)})")
    if report.rewards == "running_total":
        lines.append("# and give collect score='last'")
    return "\n".join(lines)


def as_flags(report: CheckReport) -> str:
    """Return the advised settings as options of `rollout run`."""
    settings = report.settings | ({"score": "last"} if report.rewards == "running_total" else {})
    words = ["--concurrency", str(settings["size"])]
    for name in ("adapter", "transport", "resume", "score"):
        if name in settings:
            words += [f"--{name}", settings[name]]
    for key, value in report.settings.get("wire", {}).items():
        words += ["--wire", f"{key}={value}"]
    for path in settings.get("volatile", ()):
        words += ["--volatile", path]
    if "reuse" in settings:
        words.append("--no-reuse")
    return shlex.join(words)


def _public_module(cls: type) -> str:
    if cls is Adapter:
        return "rollout"
    return "rollout.adapters" if cls.__module__.startswith("rollout_envs.") else cls.__module__
