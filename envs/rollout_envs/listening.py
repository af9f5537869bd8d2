"""The socket that one of our servers listens on, and the check of who may connect to it."""

import hmac
import ipaddress
import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rollout_transports.errors import UsageError

BACKLOG = 4096


@dataclass(frozen=True, kw_only=True)
class Listener:
    """A bound socket with its address, and the token that clients need, if any."""

    socket: socket.socket
    url: str
    token: str | None = field(default=None, repr=False)

    def start(self) -> None:
        """Let clients connect. Until then they are refused, as by a server that is not running."""
        try:
            self.socket.listen(BACKLOG)
        except OSError as error:  # another server has begun to listen there meanwhile
            raise _cannot_listen(self.url.removeprefix("http://"), error) from None

    def refusal(self, authorization: str, origin: str | None, host: str) -> tuple[int, str] | None:
        """Return the status and reason to refuse a request with these headers, or else `None`."""
        if origin is not None and not self._is_same_origin(origin, host):
            return 403, "a page of another origin may not use this server"
        scheme, _, given = authorization.partition(" ")
        if self.token is None or (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode(errors="replace"), self.token.encode())
        ):
            return None
        return 401, "this server needs its token, as Authorization: Bearer TOKEN"

    def _is_same_origin(self, origin: str, host: str) -> bool:
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        # A page's own name can be made to resolve to loopback, and is then the Host as well.
        rebound = _is_loopback(self.socket.getsockname()[0]) and not _is_loopback(page.hostname)
        return bool(host) and page.netloc.lower() == host.lower() and not rebound


def listen(host: str, port: int, *, token: str | None = None, public: bool = False) -> Listener:
    """Return a listener that clients can already connect to. The arguments are those of `bind`."""
    listener = bind(host, port, token=token, public=public)
    listener.start()
    return listener


def bind(host: str, port: int, *, token: str | None = None, public: bool = False) -> Listener:
    """Bind a socket, for a server that calls `start` once it is ready. The caller closes it.

    Raises `UsageError` if the address cannot be bound, or if it is not loopback and there is
    neither a `token` nor `public`.
    """
    try:
        family, *_, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not (token or public or _is_loopback(str(address[0]))):
            raise UsageError(
                f"anyone who can reach {host} could run this env; give a token with --token-env "
                "VAR, or add --public"
            )
        with ExitStack() as undo:
            bound = undo.enter_context(socket.socket(family))
            if os.name == "posix":  # on Windows this would let it take a port that is in use
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            bound.bind(address)
            undo.pop_all()
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(f"{host}:{port}", error) from None
    url = f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"
    return Listener(socket=bound, url=url, token=token)


def _cannot_listen(where: str, error: Exception) -> UsageError:
    cause = getattr(error, "strerror", error)
    return UsageError(f"cannot listen on {where} ({cause}); choose another host or port")


def names_loopback(host: str) -> bool:
    """Return whether a Host header names loopback. The port is ignored, as it may be a tunnel's."""
    try:
        return "@" not in host and _is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False


def _is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
