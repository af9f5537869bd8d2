"""`rollout serve`."""

from contextlib import suppress

import anyio
import click

from rollout_envs.embedded import ENVS, find_env
from rollout_envs.embedded.server import serve
from rollout_transports.errors import UsageError
from rollout_transports.open_files import reserve_files

from .options import COUNT, json_option
from .terminal import err, show_json

_USUAL_SOCKETS = 16_384


@click.command("serve", help=f"Serve a builtin env until Ctrl-C: {', '.join(ENVS)}.")
@click.argument("name")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="8000, or 0 for any.")
@click.option("--max-sessions", type=COUNT, metavar="N", help="Refuse sessions past this many.")
@json_option
def command(name: str, host: str, port: int, max_sessions: int | None, as_json: bool) -> None:
    env = find_env(name)
    with suppress(UsageError):  # a lower limit still serves fewer clients
        reserve_files(max_sessions or _USUAL_SOCKETS)

    async def run() -> None:
        async with serve(env, host=host, port=port, max_sessions=max_sessions) as url:
            show_json({"url": url}) if as_json else click.echo(url)
            err.print(f"Serving {name}. Ctrl-C stops it.")
            await anyio.sleep_forever()

    with suppress(KeyboardInterrupt):
        anyio.run(run)
