"""Prints the env's tracebacks, each only once however many processes run into it."""

import mmap
import os
import sys
import traceback
import zlib

from pydantic import ValidationError

from rollout_transports.errors import RolloutError, describe

_TABLE_SIZE = 2**16
_HERE = os.path.dirname(__file__)

_shown = mmap.mmap(-1, _TABLE_SIZE)  # the master imports this, so all of its workers share it


def report(error: Exception) -> str:
    """Return what to tell a client of an error, and show its traceback if it is the env's."""
    if isinstance(error, RolloutError):
        return error.message
    show(error)
    return describe(error)[:2000]


def show(error: BaseException) -> None:
    """Print an error's traceback without the host's frames, unless it has been printed before."""
    report = traceback.TracebackException.from_exception(error)
    own = [each for each in report.stack if not each.filename.startswith(_HERE)]
    if isinstance(error, ValidationError) and all(map(_is_in_validator, own)):
        return  # it is the action's fault, and the client is told
    places = [(each.filename, each.lineno) for each in report.stack]
    place = zlib.crc32(ascii((type(error), places)).encode()) % _TABLE_SIZE
    if not _shown[place]:
        _shown[place] = 1
        report.stack = traceback.StackSummary.from_list(own)
        print("".join(report.format()), end="", file=sys.stderr, flush=True)


def _is_in_validator(frame: traceback.FrameSummary) -> bool:
    return "/pydantic/" in frame.filename or "/openenv/core/" in frame.filename
