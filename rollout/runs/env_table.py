"""The keys that say how to reach an env. A sweep file has them in a table, and flags name them."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, InstanceOf, SecretStr

from rollout_transports.auth import modal_headers
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker
from rollout_transports.link import MAX_REPLY_BYTES

from ..pool.arguments import Options
from ..pool.env_settings import MAX_HANDSHAKES, EnvSettings, Resume, Transport
from ..pool.local import Local, local_in, names_a_local_env
from ..pool.settings import RetryPolicy, Timeouts
from ..pool.targets import names_an_image

Count = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[FiniteFloat, Field(gt=0)]
Pause = Annotated[FiniteFloat, Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]
T = TypeVar("T", bound=Options)

# Each key, and the field of `Timeouts` or `RetryPolicy` that it sets.
_TIMEOUTS = {f"{name}_timeout": name for name in Timeouts.model_fields if name != "keepalive"}
_RETRY = {f"retry_{name}": name for name in RetryPolicy.model_fields if name != "first_contact"}
_RETRY["first_contact"] = "first_contact"
# The keys that only some targets have a use for.
_NEEDS: dict[str, tuple[type, ...]] = {
    "container_port": (Docker,),
    "docker_args": (Docker,),
    "env_vars": (Docker, Command, Local),
    "replicas": (Docker, Command),
    "import_each": (Local,),
    "shared": (Local,),
    "max_disk": (Local,),
}


class Table(BaseModel, extra="forbid", strict=True, defer_build=True):
    pass


class EnvKeys(Table):
    url: Any = None
    command: str | list[str] | None = None
    adapter: Any = None
    volatile: Names = []
    transport: Transport | None = None
    wire: Any = None
    resume: Resume | None = None
    reuse: bool | None = None
    max_sessions: Count | None = None
    max_handshakes: Count = MAX_HANDSHAKES
    max_reply_bytes: Annotated[int, Field(ge=1)] = MAX_REPLY_BYTES

    headers: dict[str, str] = {}
    header_env: dict[str, str] = {}
    token_env: str | None = None
    modal: bool = False
    ca_file: str | None = None

    timeouts: InstanceOf[Timeouts] | None = None
    connect_timeout: Seconds | None = None
    step_timeout: Seconds | None = None
    acquire_timeout: Seconds | None = None
    idle_timeout: Seconds | None = None
    startup_timeout: Seconds | None = None
    keepalive: bool | Seconds = True

    retry: InstanceOf[RetryPolicy] | None = None
    first_contact: Pause | None = None
    retry_deadline: Pause | None = None
    retry_attempts: Count | None = None
    retry_backoff: Pause | None = None
    retry_max_backoff: Pause | None = None

    import_each: bool = False
    shared: Any = ()
    max_disk: Count | None = None
    replicas: Count = 1
    env_vars: Names = []
    container_port: Count = 8000
    docker_args: Names = []

    def settings(self, folder: Path = Path(), spell: Callable[[str], str] = str) -> EnvSettings:
        """Paths are relative to `folder`. `spell` gives a key as the user wrote it, for errors."""
        timeouts = self._laid_over(self.timeouts or Timeouts(), _TIMEOUTS)
        if self.keepalive is not True:
            timeouts = timeouts.model_copy(update={"keepalive": self.keepalive or None})
        settings = EnvSettings.of(
            self._targets(folder, spell),
            adapter=self.adapter,
            resume=self.resume,
            retry=self._laid_over(self.retry or self._roomy_retry(), _RETRY),
            timeouts=timeouts,
            transport=self.transport,
            wire=self.wire,
            reuse=self.reuse,
            max_handshakes=self.max_handshakes,
            max_reply_bytes=self.max_reply_bytes,
        )
        if not self.volatile:
            return settings
        adapter = copy.copy(settings.adapter)
        adapter.volatile = frozenset({*adapter.volatile, *self.volatile})
        return replace(settings, adapter=adapter)

    def _roomy_retry(self) -> RetryPolicy:
        """Defaults that leave room for the waits that were asked for."""
        usual = RetryPolicy()
        longest = max(usual.deadline, self.first_contact or 0, self.retry_deadline or 0)
        return usual if longest == usual.deadline else RetryPolicy(deadline=longest, attempts=2**31)

    def _laid_over(self, base: T, keys: dict[str, str]) -> T:
        given = {field: getattr(self, key) for key, field in keys.items()}
        return base.model_copy(update={name: v for name, v in given.items() if v is not None})

    def _targets(self, folder: Path, spell: Callable[[str], str]) -> list[Any]:
        if (self.url is None) == (self.command is None):
            raise UsageError("give either a url or a command")
        access = self._access(spell)
        variables = {
            name: value if given else _secret(spell("env_vars"), name)
            for name, given, value in (each.partition("=") for each in self.env_vars)
        }
        launch = {"env": variables, "replicas": self.replicas, **access}

        def target(given: Any) -> Any:
            if names_a_local_env(given):
                own = ("max_sessions", "import_each", "shared", "max_disk")
                options = {key: getattr(self, key) for key in own}
                return local_in(folder, given, env=variables, **options)
            if not isinstance(given, str):
                return given
            endpoint = Endpoint(given, ca_file=self.ca_file and folder / self.ca_file, **access)
            if not names_an_image(endpoint):
                return endpoint
            return Docker(given, port=self.container_port, run_args=self.docker_args, **launch)

        if self.command is not None:
            targets = [Command(self.command, cwd=folder, **launch)]
        else:
            several = isinstance(self.url, Sequence) and not isinstance(self.url, str)
            targets = [target(each) for each in (self.url if several else [self.url])]
        forms = {Docker: "docker:IMAGE", Command: spell("command"), Local: "a local env"}
        for key, kinds in _NEEDS.items():
            if key in self.model_fields_set and not any(isinstance(t, kinds) for t in targets):
                needs = " or ".join(forms[each] for each in kinds)
                raise UsageError(f"{spell(key)} needs {needs}; add that or leave it out")
        return targets

    def _access(self, spell: Callable[[str], str]) -> dict[str, Any]:
        headers: dict[str, str | SecretStr] = {
            **(modal_headers(required=True) if self.modal else {}),
            **self.headers,
            **{name: _secret(spell("header_env"), var) for name, var in self.header_env.items()},
        }
        token = self.token_env and _secret(spell("token_env"), self.token_env).get_secret_value()
        return {"headers": headers, "token": token, "max_sessions": self.max_sessions}


def _secret(key: str, variable: str) -> SecretStr:
    if not (value := os.environ.get(variable)):
        # Not echoed: a common slip is to give the secret itself in place of its variable's name.
        raise UsageError(f"a variable that {key} names is unset or empty; export it")
    return SecretStr(value)
