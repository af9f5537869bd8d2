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
    """Cache compiled modules in a common folder, by a hash of the source so that none is stale."""
    compile_source, started, master = SourceFileLoader.source_to_code, time.time(), os.getpid()

    def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
        cached = None
        with suppress(OSError, TypeError):
            # Modules that episodes write are not cached, or the folder would grow without end.
            if os.getpid() != master and not (more or options) and os.stat(path).st_ctime < started:
                key = hashlib.sha256(os.fsencode(path) + b"\0" + data).hexdigest()
                cached = Path(folder(), key)
                return marshal.loads(cached.read_bytes())
        code = compile_source(loader, data, path, *more, **options)
        if cached:
            with suppress(OSError):
                draft = cached.with_suffix(f".{os.getpid()}.{id(code)}")
                draft.write_bytes(marshal.dumps(code))
                draft.rename(cached)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]
