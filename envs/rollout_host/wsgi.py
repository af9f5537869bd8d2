"""Presents a WSGI app, such as Flask's, as an ASGI app.

The adapters of other libraries keep threads of their own, which would stop the process from being
cloned. This one runs the app on the host's threads.
"""

import inspect
import io
import re
import sys
from contextlib import ExitStack, suppress
from typing import Any

from anyio import to_thread

from rollout_transports.wire.openapi import ROUTES_ONLY


def is_wsgi(loaded: Any) -> bool:
    """Return whether an object is a WSGI app, judging by the names of its parameters."""
    with suppress(TypeError, ValueError):
        names = inspect.signature(loaded).parameters.keys()
        return not inspect.isclass(loaded) and bool({"environ", "start_response"} & names)
    return False


class WsgiApp:
    """An ASGI app that passes each HTTP request to a WSGI app."""

    def __init__(self, wsgi: Any) -> None:
        self._wsgi = wsgi

    def openapi(self) -> dict[str, Any]:
        """Return an OpenAPI document with only the paths and methods of a Flask app."""
        paths: dict[str, dict[str, Any]] = {}
        for rule in self._wsgi.url_map.iter_rules():
            path = re.sub(r"<(?:[^>]*:)?(\w+)>", r"{\1}", rule.rule)
            paths.setdefault(path, {}).update({method.lower(): {} for method in rule.methods})
        return {"paths": paths, ROUTES_ONLY: True}

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            environ = _environ(scope, (await receive())["body"])
            start, body = await to_thread.run_sync(self._call, environ)
            await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": body})

    def _call(self, environ: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        start: dict[str, Any] = {}
        body = io.BytesIO()

        def start_response(status: str, headers: Any, error: Any = None) -> Any:
            start["status"] = int(status[:3])
            start["headers"] = [(name.encode(), value.encode("latin-1")) for name, value in headers]
            return body.write

        with ExitStack() as stack:
            parts = self._wsgi(environ, start_response)
            stack.callback(getattr(parts, "close", lambda: None))
            body.writelines(parts)
        return start, body.getvalue()


def _environ(scope: dict[str, Any], body: bytes) -> dict[str, Any]:
    headers = {
        f"HTTP_{name.decode().upper().replace('-', '_')}": value.decode("latin-1")
        for name, value in scope["headers"]
    }
    return headers | {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": scope["path"].encode().decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "CONTENT_TYPE": headers["HTTP_CONTENT_TYPE"],
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "REMOTE_ADDR": scope["client"][0],
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": False,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
