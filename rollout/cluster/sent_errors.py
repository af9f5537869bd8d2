"""An episode's error on its way from an actor, so that its row and warning read as they do here."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import Self

from ..episodes.rules import StoredError, error_text
from .worker import portable


@dataclass(frozen=True)
class SentError:
    error: Exception
    raised_at: tuple[str, int] | None = None
    """The file and line, since pickling drops a traceback."""

    @classmethod
    def of(cls, error: Exception) -> Self:
        if portable(error) is not error:
            return cls(StoredError(error_text(error)))
        frames = list(traceback.walk_tb(error.__traceback__))
        return cls(error, (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None)

    def received(self) -> Exception:
        if self.raised_at is None:
            return self.error
        file, line = self.raised_at
        code = _in_an_actor.__code__.replace(co_filename=file)
        frame = FunctionType(code, {})().gi_frame
        return self.error.with_traceback(TracebackType(None, frame, -1, line))


def _in_an_actor() -> Iterator[None]:
    """A traceback needs a frame. A generator's keeps no caller's alive."""
    yield
