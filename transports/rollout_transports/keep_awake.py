"""Keeps a stock server from closing the env of a session that is only waiting for its policy.

With a `session_timeout`, openenv closes an idle env, leaves its socket open and says nothing, so
later steps look normal and are wrong. Any MCP request on the socket counts as activity.
"""

import anyio

from .connector import Connector
from .errors import RolloutError, is_transient
from .messages import encode
from .websocket import WebSocketLink

NUDGE_ID = "rollout-keep-awake"
_SILENCE = 0.5  # seconds; the server does not say what its timeout is
_MOST_PER_SECOND = 500
_AFTER_AN_OUTAGE = 2
_PING = {"jsonrpc": "2.0", "id": NUDGE_ID, "method": "ping"}
_NUDGE = encode({"type": "mcp", "data": _PING})
_NO_SUCH_SESSION = encode({**_PING, "params": {"session_id": "none"}})
_INVALID_PARAMS = -32602


async def keep_awake(connector: Connector) -> None:
    """Nudge the silent links to one server until cancelled, if it is openenv's own."""
    is_stock = False
    while True:
        silence = max(_SILENCE, len(connector.links) / _MOST_PER_SECOND)
        await anyio.sleep(silence / 2)
        if not is_stock and _silent(connector, silence):
            try:
                if not (is_stock := await _tracks_sessions(connector)):
                    return
            except RolloutError as error:
                if not is_transient(error):
                    return
                await anyio.sleep(_AFTER_AN_OUTAGE)
        for link in _silent(connector, silence) if is_stock else ():
            link.nudge(_NUDGE)


def _silent(connector: Connector, seconds: float) -> list[WebSocketLink]:
    # Our own host and gateway keep time themselves, and close no env unannounced.
    sockets = (link for link in connector.links if isinstance(link, WebSocketLink))
    return [link for link in sockets if not link.server_keeps_time and link.is_silent(seconds)]


async def _tracks_sessions(connector: Connector) -> bool:
    """Whether it answers as openenv does. Any other server might take a nudge for a step."""
    error = (await connector.http.fetch_json("/mcp", _NO_SUCH_SESSION)).get("error")
    return isinstance(error, dict) and error.get("code") == _INVALID_PARAMS
