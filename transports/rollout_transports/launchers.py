"""`Docker` and `Command`: servers that a pool starts for itself. `replicas` runs them."""

import hashlib
import os
import re
import shlex
import shutil
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from os import PathLike
from typing import IO

from pydantic import SecretStr

from . import hosting
from .auth import is_secret, reveal
from .endpoint import Endpoint
from .errors import UsageError
from .processes import ProcessGroup
from .redaction import remember, secret_arguments

_MAX_REPLICAS = 1024
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_IMAGE = re.compile(r"\w[\w.:/@-]*", re.ASCII)
_READ_BY_DOCKER = re.compile(r"PATH|HOME|DOCKER_.*")


class Launcher(ABC):
    """The base of the classes that say how to start an env's servers on this machine."""

    url: str
    """Its name, which is safe to show and store."""
    grace: float
    """The seconds between SIGTERM and SIGKILL."""
    advice: str
    """What to check if a server never becomes healthy."""
    echoes = False
    """Whether a server's output is copied to this process's stderr."""

    def __init__(
        self,
        env: Mapping[str, str | SecretStr] | None,
        replicas: int,
        max_sessions: int | None,
        headers: Mapping[str, str | SecretStr] | None,
        token: str | SecretStr | None,
    ) -> None:
        if type(replicas) is not int or not 1 <= replicas <= _MAX_REPLICAS:
            raise UsageError(f"replicas is {replicas!r}; use 1 to {_MAX_REPLICAS}")
        if not isinstance(env, Mapping | None):
            raise UsageError("env must be a dict of names and values")
        env = env or {}
        if None in env.values():  # what os.environ.get gives for an unset variable
            raise UsageError("a variable in env is None; give it a value or leave it out")
        self.replicas = replicas
        self.endpoint = Endpoint(
            "127.0.0.1", headers=headers, token=token, max_sessions=max_sessions
        )
        """The template for each replica's endpoint, which differs only in its port."""
        self._env = {name: reveal(value) for name, value in env.items()}
        self.secrets = {reveal(value) for name, value in env.items() if is_secret(name, value)}
        remember(self.secrets)  # the env may print them, or write them to a file
        for name, value in self._env.items():
            if not _VARIABLE.fullmatch(name) or "\0" in value:  # the message must not quote them
                raise UsageError("a variable has a bad name or value; use a name like MAX_ENVS")

    @property
    def variables(self) -> dict[str, str]:
        """The variables that its servers are given, without the secret ones."""
        return {name: value for name, value in self._env.items() if value not in self.secrets}

    @abstractmethod
    def start(self, port: int, output: IO[bytes]) -> ProcessGroup:
        """Start one server that will answer on this loopback port."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}, replicas={self.replicas}>"


class Docker(Launcher):
    """Containers of an image, which the pool starts, restarts, and removes when it closes.

    Args:
        image: The image's name, with or without `docker:` before it.
        port: The port that the server listens on inside the container.
        env: Environment variables for the container.
        replicas: How many containers to start.
        run_args: More arguments for `docker run`.
        max_sessions: The most sessions to hold on each replica.
        headers: Sent with every request.
        token: Sent as a bearer token.

    Raises:
        UsageError: An argument is bad.
    """

    grace = 0  # the process is only docker's client, and the cleanup ends the container

    def __init__(
        self,
        image: str,
        *,
        port: int = 8000,
        env: Mapping[str, str | SecretStr] | None = None,
        replicas: int = 1,
        run_args: Sequence[str] = (),
        max_sessions: int | None = None,
        headers: Mapping[str, str | SecretStr] | None = None,
        token: str | SecretStr | None = None,
    ) -> None:
        super().__init__(env, replicas, max_sessions, headers, token)
        self._image = image = str(image).strip().removeprefix("docker:").removeprefix("//")
        if not _IMAGE.fullmatch(image):
            raise UsageError("that is not an image's name; write it like docker:my-env:latest")
        if type(port) is not int or not 0 < port < 2**16:
            raise UsageError(f"the container's port is {port!r}; use 1 to 65535")
        if clash := next(filter(_READ_BY_DOCKER.fullmatch, self._env), None):
            raise UsageError(
                f"{clash} would change docker's own client; pass --env={clash}=VALUE "
                "through run_args or --docker-arg"
            )
        self.url = f"docker:{image}"
        self._port = port
        self._run_args = split_command(run_args)
        self.secrets |= secret_arguments(self._run_args).keys()
        self.advice = f"check that it listens on 0.0.0.0:{port}, or name the container's port"

    def start(self, port: int, output: IO[bytes]) -> ProcessGroup:
        if (docker := shutil.which("docker")) is None:
            raise UsageError(
                "there is no docker program on the PATH; install it, or start the server "
                "yourself and give its address",
                endpoint=self.url,
            )
        name = f"rollout-{uuid.uuid4().hex[:12]}"
        argv = [docker, "run", "--rm", "--name", name, "--label", "openenv-rollout"]
        argv += ["--publish", f"127.0.0.1:{port}:{self._port}"]
        for variable in self._env:  # by name, since anyone can read a command line
            argv += ["--env", variable]
        return ProcessGroup(
            [*argv, *self._run_args, self._image],
            env=os.environ | self._env,  # a container gets only those named above
            output=output,
            cleanup=[docker, "rm", "--force", name],
        )


class Command(Launcher):
    """A local server, which the pool starts, restarts, and stops with all its children.

    Args:
        command: A list of words, or a string that is split as a shell would; no shell runs it. The
            port to listen on replaces `{port}` in it, and is in the variable `PORT`.
        env: Environment variables for the server. It inherits this process's too, except those that
            are named like secrets.
        replicas: How many servers to start.
        cwd: The folder to run it in.
        max_sessions: The most sessions to hold on each replica.
        headers: Sent with every request.
        token: Sent as a bearer token.

    Raises:
        UsageError: An argument is bad.
    """

    grace = 5
    advice = "check that it listens on {port} or $PORT, at 127.0.0.1"

    def __init__(
        self,
        command: str | Sequence[str | PathLike[str]],
        *,
        env: Mapping[str, str | SecretStr] | None = None,
        replicas: int = 1,
        cwd: str | PathLike[str] | None = None,
        max_sessions: int | None = None,
        headers: Mapping[str, str | SecretStr] | None = None,
        token: str | SecretStr | None = None,
    ) -> None:
        super().__init__(env, replicas, max_sessions, headers, token)
        self._argv = argv = split_command(command)
        self.secrets |= secret_arguments(self._argv).keys()
        if not argv or re.match(r"\w+=", argv[0]):
            raise UsageError(
                "the command must start with a program, like 'uvicorn app:app --port {port}'; "
                "give variables with env or --env-var"
            )
        self._cwd = cwd
        # Arguments may hold secrets, so a digest stands for them.
        digest = hashlib.sha256(os.fsencode("\0".join(argv[1:]))).hexdigest()[:6]
        self.url = f"command:{os.path.basename(argv[0])}-{digest}"

    def start(self, port: int, output: IO[bytes]) -> ProcessGroup:
        argv = [re.sub(r"\{port\}|\$PORT\b|\$\{PORT\}", str(port), word) for word in self._argv]
        withheld = secrets_to_withhold(self._env)
        env = {name: value for name, value in os.environ.items() if name not in withheld}
        env |= {"PYTHONUNBUFFERED": "1", **self._env, "PORT": str(port)}
        env[hosting.WITHHELD] = " ".join(withheld)
        try:
            return ProcessGroup(argv, env=env, output=output, cwd=self._cwd)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            raise UsageError(
                f"cannot run it ({error.strerror}: {error.filename}); check the program and folder",
                endpoint=self.url,
            ) from None


def secrets_to_withhold(named: Container[str]) -> list[str]:
    """Return, and warn of, the secret variables of this process that are not among `named`."""
    names = sorted(
        name
        for name, value in os.environ.items()
        if value and name not in named and is_secret(name, value)
    )
    if names:  # an env may look for them where we cannot see it, as in a subprocess
        fix = "if it needs one, add --env-var NAME (env= in Python)"
        warnings.warn(f"the env is not given {', '.join(names)}; {fix}", stacklevel=1)
    return names


def split_command(given: str | Sequence[str | PathLike[str]]) -> list[str]:
    """Return a command's words, split as a shell would. Raises `UsageError` if it cannot be."""
    try:
        words = shlex.split(given) if isinstance(given, str) else [str(word) for word in given]
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot split the command ({error}); check its quotes") from None
    if any("\0" in word for word in words):
        raise UsageError("the command has a NUL character; remove it")
    return words
