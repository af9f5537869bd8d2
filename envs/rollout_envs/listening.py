"""Where a server of ours listens, and whom it lets in."""

import hmac
import ipaddress
import socket
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rollout_transports.errors import UsageError

BACKLOG = 4096


@dataclass(frozen=True, kw_only=True)
class Listener:
    socket: socket.socket
    url: str
    token: str | None = field(default=None, repr=False)

    def refusal(self, authorization: str, origin: str | None, host: str) -> tuple[int, str] | None:
        """The status and the words for a request with these headers, if it is turned away."""
        if origin is not None and not self._is_own(origin, host):
            return 403, "a page of another origin may not use this server"
        scheme, _, given = authorization.partition(" ")
        if self.token is None or (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode(errors="replace"), self.token.encode())
        ):
            return None
        return 401, "this server needs its token, as Authorization: Bearer TOKEN"

    def _is_own(self, origin: str, host: str) -> bool:
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        # A page's own name can be made to resolve to loopback, and is then the Host as well.
        rebound = _is_loopback(self.socket.getsockname()[0]) and not _is_loopback(page.hostname)
        return bool(host) and page.netloc.lower() == host.lower() and not rebound


def listen(host: str, port: int, *, token: str | None = None, public: bool = False) -> Listener:
    """The caller closes its socket. Off loopback it needs a `token`, or to be `public`."""
    try:
        family, *_, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not (token or public or _is_loopback(str(address[0]))):
            raise UsageError(
                f"anyone who can reach {host} could run this env; give a token with --token-env "
                "VAR, or add --public"
            )
        bound = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {host}:{port} ({getattr(error, 'strerror', error)}); choose another "
            "host or port"
        ) from None
    url = f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"
    return Listener(socket=bound, url=url, token=token)


def names_loopback(host: str) -> bool:
    """Of a Host header. Its port may be a tunnel's."""
    try:
        return "@" not in host and _is_loopback(urlsplit(f"//{host}").hostname)
    except ValueError:
        return False


def _is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
