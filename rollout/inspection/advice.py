"""From findings to settings, and from settings to text that can be pasted."""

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
    """`size`, `adapter`, `volatile`, `transport`, `wire`, `resume` and `reuse`, if they matter."""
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
    """When attaching fails, a pool goes on to replay unless the adapter forbids it.

    Its class must say so, since pasted settings build an instance of their own.
    """
    return not (adapter.replayable or type(adapter).replayable)


def as_python(report: CheckReport) -> str:
    settings = dict(report.settings)
    name, volatile = settings.pop("adapter", None), settings.pop("volatile", None)
    imports = {"rollout": {"Pool"}}
    arguments = [repr(report.endpoint), *(f"{key}={value!r}" for key, value in settings.items())]
    if report.endpoint.startswith("command:"):  # its words may hold secrets, so they are left out
        imports["rollout"].add("Command")
        arguments[0] = "Command(...)"
    if volatile:
        adapter = find_adapter(name)
        kinds = [type(adapter)]
        if isinstance(adapter, ClientAdapter):
            kinds.append(
                adapter.client if isinstance(adapter.client, type) else type(adapter.client)
            )
        for kind in kinds:
            imports.setdefault(_home(kind), set()).add(kind.__name__)
        inner = ", ".join([*(kind.__name__ for kind in kinds[1:]), f"volatile={volatile!r}"])
        arguments.append(f"adapter={kinds[0].__name__}({inner})")
    elif name:
        arguments.append(f"adapter={name!r}")
    lines = [f"from {module} import {', '.join(sorted(imports[module]))}" for module in imports]
    lines.append(f"pool = Pool({', '.join(arguments)})")
    if score := _score_for(report):
        lines.append(f"# and give collect score={score!r}")
    return "\n".join(lines)


def as_flags(report: CheckReport) -> str:
    """The options for `rollout run`."""
    settings = report.settings | ({"score": score} if (score := _score_for(report)) else {})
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


def _home(kind: type) -> str:
    if kind is Adapter:
        return "rollout"
    return "rollout.adapters" if kind.__module__.startswith("rollout_envs.") else kind.__module__


def _score_for(report: CheckReport) -> str | None:
    """Not among the `settings`, which are a pool's."""
    return "last" if report.rewards == "running_total" else None
