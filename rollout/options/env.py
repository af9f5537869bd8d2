"""The options that say how to reach an env, how long to wait for it, and how to recover."""

from os import PathLike
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import InstanceOf, SecretStr, field_validator

from rollout_transports.link import MAX_REPLY_BYTES

from .base import Count, Names, Options, Pause, Seconds, Share, option, whole

Resume: TypeAlias = Literal["attach", "replay", "off"]
Transport: TypeAlias = Literal["ws", "http"]


class Timeouts(Options, frozen=True):
    """How long a pool waits, in seconds.

    It waits `connect` for one handshake, `step` for any one reply, `acquire` for free sessions, and
    `startup` for a server to start. An unused socket is closed after `idle`, and one whose pings go
    unanswered after `keepalive`; `keepalive=None` sends no pings. Raises `UsageError` for a value
    that is not positive.
    """

    connect: Seconds = option(10.0, "Seconds to wait for one connection.")
    step: Seconds = option(120.0, "Seconds to wait for one reply, unless the adapter sets them.")
    acquire: Seconds = option(300.0, "Seconds to wait for a free session.")
    keepalive: Seconds | None = option(60.0, "Seconds that pings may go unanswered.")
    idle: Seconds = option(30.0, "Seconds that an unused socket keeps its slot on the server.")
    startup: Seconds = option(600.0, "Seconds to wait for a server or a Space to start.")


class RetryPolicy(Options, frozen=True):
    """How long to keep trying after a link fails: for `attempts` tries or `deadline` seconds.

    `first_contact` is the deadline for an address that has never answered, which is more likely a
    typo. The pause between tries starts at `backoff` seconds and doubles up to `max_backoff`, with
    jitter. Raises `UsageError` for a negative or unknown setting.
    """

    attempts: Count = option(100, "The most tries to reach a server, counting the failed one.")
    deadline: Pause = option(90.0, "Seconds to wait for a server that has gone down.")
    first_contact: Pause = option(3.0, "Seconds to wait for a server that has never answered.")
    backoff: Pause = option(0.05, "The first pause between tries, in seconds.")
    max_backoff: Pause = option(2.0, "The longest pause between tries, in seconds.")


def _same_as(model: type[Options], name: str, **usage: Any) -> Any:
    """Declare an option that sets one field of `Timeouts` or `RetryPolicy`."""
    field = model.model_fields[name]
    return option(field.default, field.description or "", **usage)


class EnvOptions(Options, frozen=True):
    """How to reach an env. `Pool` takes these, and so does every job that makes its own pool."""

    adapter: Any = option(None, "A registered adapter's name, or module:Class.", "NAME")
    volatile: Names = option((), "A field of a reply that a replay may change.", "FIELD")
    transport: Transport | None = option(
        None,
        "WebSocket or HTTP. By default it is found out.",
    )
    wire: Any = option(
        None, "The shape of a server written by hand, such as action=bare.", "KEY=VALUE"
    )
    max_reply_bytes: Count = option(MAX_REPLY_BYTES, "The longest reply to accept.")

    headers: dict[str, str | SecretStr] = option(
        {}, "A request header.", "'NAME: VALUE'", flag="header", secret=True
    )
    header_env: dict[str, str] = option(
        {}, "A secret header, read from a variable.", "NAME=VAR", secret=True
    )
    token_env: str | None = option(None, "The variable with a bearer token.", "VAR", secret=True)
    modal: bool = option(False, "Send MODAL_PROXY_KEY and MODAL_PROXY_SECRET.")
    ca_file: str | PathLike[str] | None = option(None, "A private certificate authority.", "PEM")

    replicas: Count = option(1, "How many servers or containers to start.")
    env_vars: Names = option(
        (), "A variable for the env that is started.", "NAME[=VALUE]", flag="env-var", secret=True
    )
    container_port: Annotated[int, whole(1, 65535)] = option(8000, "The port inside docker:IMAGE.")
    docker_args: Names = option(
        (), "An argument for docker run.", "ARG", flag="docker-arg", secret=True
    )
    import_each: bool = option(False, "Import a local env anew in each of its processes.")
    shared: Any = option(
        (), "A path that all episodes of a local env write for real.", "PATH", flag="share"
    )
    max_disk: Count | None = option(
        None, "The megabytes that one episode of a local env may write.", "MB"
    )

    timeouts: InstanceOf[Timeouts] | None = option(None, "All the timeouts at once.", flag=False)
    connect_timeout: Seconds = _same_as(Timeouts, "connect")
    step_timeout: Seconds = _same_as(Timeouts, "step")
    startup_timeout: Seconds = _same_as(Timeouts, "startup")
    keepalive: Seconds | None = _same_as(Timeouts, "keepalive")
    acquire_timeout: Seconds = _same_as(Timeouts, "acquire", needs_pool=True)
    idle_timeout: Seconds = _same_as(Timeouts, "idle", needs_pool=True)

    retry: InstanceOf[RetryPolicy] | None = option(
        None, "All the settings of retries at once.", flag=False, needs_pool=True
    )
    first_contact: Pause = _same_as(RetryPolicy, "first_contact", needs_pool=True)
    retry_deadline: Pause = _same_as(RetryPolicy, "deadline", needs_pool=True)
    retry_attempts: Count = _same_as(RetryPolicy, "attempts", needs_pool=True)
    retry_backoff: Pause = _same_as(RetryPolicy, "backoff", needs_pool=True)
    retry_max_backoff: Pause = _same_as(RetryPolicy, "max_backoff", needs_pool=True)

    resume: Resume | None = option(
        None,
        "How an episode goes on after its link drops. By default rollout's host keeps it, and "
        "elsewhere it is replayed if the adapter allows.",
        needs_pool=True,
    )
    reuse: bool | None = option(
        None,
        "Whether one env instance may play several episodes. By default it may, unless it is "
        "hosted.",
        needs_pool=True,
    )
    pack: bool | None = option(
        None,
        "Whether a local env's sessions share one process for each core, for speed. By default "
        "only those of a vector env of gym:ID do.",
        needs_pool=True,
    )
    max_sessions: Count | None = option(None, "The most sessions on one server.", needs_pool=True)
    max_handshakes: Count = option(64, "The most connection attempts at once.", needs_pool=True)
    chaos: Share = option(0.0, "Cut this share of requests, to test recovery.", needs_pool=True)

    @field_validator("keepalive", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        """Read true and false, since TOML has no null."""
        return Timeouts().keepalive if value is True else None if value is False else value

    def all_timeouts(self) -> Timeouts:
        """Return `timeouts`, with those that were given one by one laid over it."""
        given = self.given()
        changes = {k.removesuffix("_timeout"): given[k] for k in given if k.endswith("_timeout")}
        if "keepalive" in given:
            changes["keepalive"] = self.keepalive
        return (self.timeouts or Timeouts()).replace(**changes)

    def retry_policy(self) -> RetryPolicy:
        """Return `retry`, with the settings that were given one by one laid over it."""
        given = {name.removeprefix("retry_"): value for name, value in self.given().items()}
        changes = {name: given[name] for name in RetryPolicy.model_fields if name in given}
        longest = max(self.first_contact, self.retry_deadline)
        if self.retry is None and longest > RetryPolicy().deadline:
            # The default bounds must not end a longer wait that was asked for.
            changes = {"deadline": longest, "attempts": 2**31} | changes
        return (self.retry or RetryPolicy()).replace(**changes)


POOL_ONLY = frozenset(name for name in EnvOptions.model_fields if EnvOptions.usage(name).needs_pool)
"""The options that `load` and `check` lack, because they use no pool."""
