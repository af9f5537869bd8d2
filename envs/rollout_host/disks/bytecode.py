"""Compiles a module once for all episodes, since each one's `__pycache__` ends with it."""

import hashlib
import marshal
import os
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any


def share_bytecode(folder: Callable[[], str]) -> None:
    """Keep code in this folder by the hash of its source, so that none is ever out of date."""
    compile_source, started, master = SourceFileLoader.source_to_code, time.time(), os.getpid()

    def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
        kept = None
        with suppress(OSError, TypeError):
            # What episodes write is left out, or the folder would grow without end.
            if os.getpid() != master and not (more or options) and os.stat(path).st_ctime < started:
                kept = Path(folder(), hashlib.sha256(os.fsencode(path) + b"\0" + data).hexdigest())
                return marshal.loads(kept.read_bytes())
        code = compile_source(loader, data, path, *more, **options)
        if kept:
            with suppress(OSError):
                draft = kept.with_suffix(f".{os.getpid()}.{id(code)}")
                draft.write_bytes(marshal.dumps(code))
                draft.rename(kept)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
