"""Runs an agent that is a command, in a folder of its own and under the `keeper`."""

import asyncio
import base64
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import rollout_host
from rollout_transports.auth import mask_secrets
from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import RolloutError
from rollout_transports.output import TAIL_LINES
from rollout_transports.redaction import masked_command, redacted_text

from ...episodes.policy import CannotPlay
from ...episodes.temp_folders import folder_for
from ...models.apis.call import CallFailed
from ...models.apis.items import read_part
from ...models.apis.reading import text_in
from .context import AgentContext
from .variables import inherited_variables, variables_for

MAX_ANSWER_BYTES = 2**20
_MAX_ERROR_BYTES = 2**16
_MAX_ERROR_CHARACTERS = 3000
_KILL_TIMEOUT = 10  # seconds, since a process that is stuck in the kernel survives SIGKILL
_KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]


class AgentCommand:
    """An agent's command, ready to be run for any number of episodes.

    Relative paths in `words` are from `folder`. `passed` names the secret variables that it is
    given, and `keys` are the model's. Raises `CannotPlay` if there is no such program.
    """

    def __init__(
        self, words: Sequence[str], folder: Path, passed: Collection[str], keys: Collection[str]
    ) -> None:
        self._name = masked_command(list(words))[0]
        program = shutil.which(str(folder / words[0]) if os.sep in words[0] else words[0])
        if program is None:
            raise self._cannot_run("there is no such program, or it is not executable")
        arguments = (_made_absolute(each, folder) for each in words[1:])
        self._argv = [os.path.abspath(program), *arguments]
        self._variables = inherited_variables(passed, keys)
        # Python would look for these in the episode's empty folder.
        paths = [str(folder)] if "-m" in words else []
        if inherited := self._variables.get("PYTHONPATH"):
            paths += map(os.path.abspath, inherited.split(os.pathsep))
        if paths:
            self._variables["PYTHONPATH"] = os.pathsep.join(paths)

    async def __call__(self, context: AgentContext) -> str | None:
        """Return the command's output, or raise if it fails. Cancelling this ends its processes."""
        try:
            process = _Process(self._argv, self._variables | variables_for(context), context)
        except OSError as error:
            raise self._cannot_run(error.strerror) from None
        try:
            await process.report.ended.wait()
        finally:
            await uninterrupted(process.stop())
        match process.report.text():
            case "0":
                return process.output.text().strip() or None
            case "":
                how = "was killed"
            case code if code.isdecimal():
                how = f"exited with code {code}"
            case code if code.startswith("-"):
                how = f"was killed by signal {code[1:]}"
            case reason:
                raise self._cannot_run(reason)
        errors = redacted_text(mask_secrets(process.errors.text(), [context.api_key]))
        tail = "\n".join(errors.strip().splitlines()[-TAIL_LINES:])[-_MAX_ERROR_CHARACTERS:]
        raise RolloutError(f"the agent's command {how}" + (tail and f". Its stderr ends:\n{tail}"))

    def _cannot_run(self, reason: str | None) -> CannotPlay:
        return CannotPlay(f"cannot run the agent's command, {self._name} ({reason}); check it")


def _made_absolute(word: str, folder: Path) -> str:
    """Return the word with any relative path in it made absolute."""
    flag, equals, path = word.partition("=") if word.startswith("-") else ("", "", word)
    # A bare word such as `test` is more likely a subcommand than the folder of that name.
    exists = os.path.exists if os.sep in path else os.path.isfile
    whole = os.path.join(folder, path)
    return flag + equals + whole if path and exists(whole) else word


class _Process:
    """One run of a command. It starts without an await, so no cancellation can lose track of it."""

    def __init__(self, argv: list[str], variables: dict[str, str], context: AgentContext) -> None:
        self._files = files = ExitStack()
        home = folder_for(files)
        with ExitStack() as undo, ExitStack() as theirs:
            undo.push(files)
            (work := home / "work").mkdir()
            (temporary := home / "tmp").mkdir()
            stdin = theirs.enter_context(tempfile.TemporaryFile())
            _write_observation(context, stdin, work)
            self._socket, keepers = socket.socketpair()
            files.enter_context(self._socket)
            number = theirs.enter_context(keepers).fileno()
            packages = str(Path(rollout_host.__file__).parents[1])
            self._keeper = keeper = subprocess.Popen(
                [*_KEEPER, packages, str(number), str(os.getpid()), *argv],
                env=variables | {"PWD": str(work), "TMPDIR": str(temporary)},
                cwd=work,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[number],
                start_new_session=True,  # Ctrl-C must not look like a crash of the agent
            )
            undo.pop_all()
        assert keeper.stdout and keeper.stderr
        self.report = self._read(self._socket.fileno(), _MAX_ERROR_BYTES)
        self.output = self._read(files.enter_context(keeper.stdout).fileno(), MAX_ANSWER_BYTES)
        self.errors = self._read(files.enter_context(keeper.stderr).fileno(), _MAX_ERROR_BYTES)

    def _read(self, file: int, most: int) -> "_Tail":
        self._files.callback((tail := _Tail(file, most)).close)
        return tail

    async def stop(self) -> None:
        """Have the keeper end every process, and wait for that."""
        with self._files, suppress(TimeoutError):
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(_KILL_TIMEOUT):
                await self.report.ended.wait()
                while self._keeper.poll() is None:
                    await asyncio.sleep(0.002)
        del self._files  # the folder lasts as long as this


def _write_observation(context: AgentContext, stdin: IO[bytes], folder: Path) -> None:
    try:
        contents = [*(text_in(each, "content", read_part) for each in context.prompt), context.text]
    except CallFailed:
        raise CannotPlay(
            "a command reads only text from a dataset's prompt; use a function"
        ) from None
    stdin.write("\n\n".join(filter(None, contents)).encode(errors="replace") + b"\n")
    stdin.seek(0)
    for number, url in enumerate(context.images, 1):
        kind, _, data = url.removeprefix("data:image/").partition(";base64,")
        (folder / f"observation-{number}.{kind}").write_bytes(base64.b64decode(data + "=="))


class _Tail:
    """Reads a pipe or a socket on the event loop, and keeps its last `most` bytes."""

    def __init__(self, file: int, most: int) -> None:
        self.ended = asyncio.Event()
        self._file, self._most, self._kept, self._skipped = file, most, bytearray(), 0
        self._loop = asyncio.get_running_loop()
        os.set_blocking(file, False)
        self._loop.add_reader(file, self._read)

    def text(self) -> str:
        text = self._kept.decode(errors="replace")
        if not self._skipped:
            return text
        rest = text.split(maxsplit=1)[-1:]  # the first word may be the end of a secret
        return f"[over {self._skipped:,} bytes were skipped]\n{''.join(rest)}"

    def close(self) -> None:
        self._read()
        self._loop.remove_reader(self._file)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            self._kept += (data := os.read(self._file, self._most))
            self._skipped += (extra := max(len(self._kept) - self._most, 0))
            del self._kept[:extra]
            if not data:
                self._loop.remove_reader(self._file)
                self.ended.set()
