"""A program that runs an agent's command, and then kills every process that it started.

Its arguments are the folder that holds `rollout_host`, a socket to rollout, rollout's process id,
and the command. It stops the command when the socket ends or rollout dies. Last, it writes to the
socket the command's exit code, or else why the command could not start.
"""

import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress

_GRACE = 1.0  # seconds between SIGTERM and SIGKILL


def _stop_when_told(socket: int, owner: int, command: int) -> None:
    told = select.poll()
    told.register(socket, select.POLLIN)
    with suppress(OSError):
        while not told.poll(500):
            os.kill(owner, 0)  # a fork of rollout may hold the socket open after it has died
    with suppress(OSError):
        os.killpg(command, signal.SIGTERM)
        time.sleep(_GRACE)
    with suppress(OSError):
        os.kill(command, signal.SIGKILL)


def _run(socket: int, owner: int, argv: list[str]) -> str:
    from rollout_host.process_tree import adopt, kill_descendants

    adopt()
    ignored = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python, which the command would inherit
    try:
        command = os.posix_spawn(argv[0], argv, os.environ, setpgroup=0, setsigdef=ignored)
    except OSError as error:
        return str(error.strerror)
    threading.Thread(target=_stop_when_told, args=(socket, owner, command), daemon=True).start()
    while (ended := os.wait())[0] != command:
        pass
    with suppress(OSError):
        os.killpg(command, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            kill_descendants()
            os.wait()
    return str(os.waitstatus_to_exitcode(ended[1]))


def main() -> None:
    folder, socket, owner, *argv = sys.argv[1:]
    sys.path.append(folder)
    os.set_inheritable(int(socket), False)
    if os.fork():  # Ray kills an actor's children along with it, so a grandchild does the work
        os.wait()
    else:
        report = _run(int(socket), int(owner), argv)
        with suppress(OSError):
            os.write(int(socket), report.encode())
    os._exit(0)


if __name__ == "__main__":
    main()
