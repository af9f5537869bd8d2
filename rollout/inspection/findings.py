"""The report that `check` returns, and the settings that it advises, as code and as flags."""

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pydantic_core import to_jsonable_python

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.wire.shape import stated

from ..pool.env_settings import EnvSettings

RewardPattern: TypeAlias = Literal["each_step", "last_step", "running_total", "none"]


@dataclass(kw_only=True)
class CheckReport:
    """The result of `check`. `None` always means unknown.

    Attributes:
        endpoint, reachable, dialect: The env, whether it answered, and its protocol.
        problem: What stopped the check before its end.
        schema, tools: The server's `/schema`, and the names of its MCP tools.
        capacity: The most sessions that the server holds, known only if it refused one.
        sessions_opened: The most sessions that the check held at once.
        latency: Median seconds to `connect`, `reset` and `step`.
        actions_arrive: Whether different actions gave different replies.
        arguments_arrive: For each argument of the task, whether changing it changed the replies.
        honours_seed: Whether one seed always gave one episode, and another seed gave another.
        isolated: Whether other sessions left an episode unchanged.
        clean_reset: Whether an earlier episode on the same socket left the next unchanged.
        private_files: How rollout's host gives each episode its files: "overlay" or "copies".
        replayable: Whether a pool may rebuild a lost episode by sending its actions again.
        volatile: Fields that a replay may change: those declared, and clocks, durations and ids.
        random_fields: Other fields that differed between runs of one episode.
        attach: Whether a session outlived its socket.
        drawn_actions: The actions that the policy "random" played.
        rewards: When the env pays: "each_step", "last_step", "running_total" or "none".
        score_candidates: Guesses at a `score`, with their values in one episode. A URL has `None`.
        notes: The reason for each finding, by the finding's name.
        settings: The pool options that suit this env, where they differ from the defaults.
    """

    endpoint: str
    reachable: bool = False
    problem: str | None = None
    dialect: str | None = None
    schema: dict[str, Any] | None = None
    tools: list[str] | None = None
    capacity: int | None = None
    sessions_opened: int = 0
    latency: dict[str, float] = field(default_factory=dict)
    actions_arrive: bool | None = None
    arguments_arrive: dict[str, bool | None] = field(default_factory=dict)
    honours_seed: bool | None = None
    isolated: bool | None = None
    clean_reset: bool | None = None
    private_files: str | None = None
    replayable: bool | None = None
    volatile: list[str] = field(default_factory=list)
    random_fields: list[str] = field(default_factory=list)
    attach: bool | None = None
    drawn_actions: list[dict[str, Any]] = field(default_factory=list)
    rewards: RewardPattern | None = None
    score_candidates: dict[str, float | None] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `rollout check --json` prints."""
        return dict(to_jsonable_python(self, inf_nan_mode="null"))


def settings_for(report: CheckReport, env: EnvSettings, name: str | None) -> dict[str, Any]:
    """Return the pool options that suit the env, leaving out those whose default suits it."""
    adapter, resume = env.adapter, None
    if not report.replayable:
        resume = "attach" if report.attach and never_replays(adapter) else "off"
    settings = {
        "size": 1 if report.isolated is False else report.capacity or report.sessions_opened or 1,
        "adapter": name,
        "volatile": sorted(set(report.volatile) - set(type(adapter).volatile)) or None,
        "transport": None if env.transport == "ws" else env.transport,
        "wire": stated(env.wire) or None,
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
    imports, where = "Pool", repr(report.endpoint)
    if report.endpoint.startswith("command:"):  # a command may hold secrets, so it is left out
        imports, where = "Command, Pool", "Command(...)"
    keywords = ", ".join(f"{name}={value!r}" for name, value in report.settings.items())
    hint = "\n# and give collect score='last'" if report.rewards == "running_total" else ""
    return f"from rollout import {imports}\npool = Pool({where}, {keywords}){hint}"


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
