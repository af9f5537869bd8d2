"""The `rollout` command. Exit 0 is success, 1 a failed run or threshold, and 2 bad usage."""

import importlib
import os
import signal
import sys
from typing import Any

import click

from rollout_transports.errors import OutOfMemory, RolloutError, UsageError

from .terminal import INTERRUPTED, show_error, show_events

OWN_PROCESS = "own process"
"""The context's `obj` when the command is the whole program, and so may replace its process."""

_COMMANDS = (
    "run",
    "sweep",
    "report",
    "view",
    "export",
    "rescore",
    "replay",
    "branch",
    "load",
    "check",
    "serve",
)


class _Commands(click.Group):
    """Imports only the command that is run, and turns our errors into messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__package__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (RolloutError, OSError) as error:
            show_error(error)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            show_error(OutOfMemory())
            ctx.exit(1)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="openenv-rollout")
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="Log every drop, replay and loss, and a policy's traceback.",
)
def main(verbose: bool) -> None:
    """Run, evaluate and load-test OpenEnv environments."""
    show_events(verbose)
    sys.path.append(os.getcwd())  # for module:function, without shadowing what is installed
    # A scheduler's SIGTERM gets the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
