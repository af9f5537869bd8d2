"""Keeps a stock server from closing the env of a session that is only waiting for its policy.

With a `session_timeout`, openenv closes an idle env, leaves its socket open and says nothing, so
later steps look normal and are wrong. Any MCP request on the socket counts as activity.
"""

import anyio

from .connector import Connector
from .errors import RolloutError, is_transient
from .messages import encode
from .websocket import WebSocketLink

KEEP_AWAKE_ID = "rollout-keep-awake"
_IDLE_LIMIT = 0.5  # seconds; the server does not say what its timeout is
_MAX_PINGS_PER_SECOND = 500
_PAUSE_AFTER_OUTAGE = 2
_PING = {"jsonrpc": "2.0", "id": KEEP_AWAKE_ID, "method": "ping"}
_PING_FRAME = encode({"type": "mcp", "data": _PING})
_NO_SUCH_SESSION = encode({**_PING, "params": {"session_id": "none"}})


async def keep_awake(connector: Connector) -> None:
    """Ping a server's idle links until cancelled. Return at once if it is not openenv's own."""
    is_stock = False
    while True:
        idle_limit = max(_IDLE_LIMIT, len(connector.links) / _MAX_PINGS_PER_SECOND)
        await anyio.sleep(idle_limit / 2)
        if not is_stock and _idle_links(connector, idle_limit):
            try:  # a server that does not answer as openenv does might take a ping for a step
                if not (is_stock := await connector.denies_session(_NO_SUCH_SESSION)):
                    return
            except RolloutError as error:
                if not is_transient(error):
                    return
                await anyio.sleep(_PAUSE_AFTER_OUTAGE)
        for link in _idle_links(connector, idle_limit) if is_stock else ():
            link.send_keep_awake(_PING_FRAME)


def _idle_links(connector: Connector, seconds: float) -> list[WebSocketLink]:
    # rollout's host and gateway never close an env without saying so.
    sockets = (link for link in connector.links if isinstance(link, WebSocketLink))
    return [link for link in sockets if not link.server_times_steps and link.is_idle_for(seconds)]
