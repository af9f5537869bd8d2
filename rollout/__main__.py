"""The start of the `rollout` command's process. It imports little until Ctrl-C is safe."""

import io
import os
import signal
import sys
from typing import Any


class _Stderr(io.FileIO):
    """Progress is not worth a run, so what cannot be written is dropped."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def main() -> None:
    # Until the command has loaded there is nothing to clean up, and an import may swallow a signal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(130))
    if sys.stderr is not None:
        raw = _Stderr(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(
            io.BufferedWriter(raw), sys.stderr.encoding, "backslashreplace", line_buffering=True
        )

    from .cli.main import OWN_PROCESS
    from .cli.main import main as command

    command(obj=OWN_PROCESS)


if __name__ == "__main__":
    main()
