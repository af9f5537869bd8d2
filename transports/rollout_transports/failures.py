"""Turns a failed connection or an HTTP status into a typed error, for both transports."""

import errno
import re
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from .endpoint import Endpoint, redact
from .errors import AuthFailed, ConnectFailed, ProtocolError, RolloutError
from .proxy import proxy_for

WITHOUT_WEBSOCKET = (200, 400, 403, 404, 405, 426, 500, 501)
"""The statuses with which a server that has no `/ws` may answer an upgrade."""
_NO_WEBSOCKET_ADVICE = (
    ". A wrong path gives this too, and so does a server with no /ws; if it has HTTP routes, add "
    '--transport http (transport="http")'
)


def unreachable(endpoint: Endpoint, error: BaseException) -> ConnectFailed:
    """Return the error for a connection that could not be opened, with advice for its cause."""
    if endpoint.label is not None and getattr(error, "errno", None) != errno.EMFILE:
        return ConnectFailed("cannot reach the env's host; see its output", endpoint=endpoint.url)
    permanent = isinstance(error, ssl.SSLCertVerificationError)
    if permanent:
        advice = "if its certificate is your own, name the authority with ca_file or --ca-file"
    elif isinstance(error, OSError) and error.errno == errno.EMFILE:
        advice = "raise the open-file limit (ulimit -n) or use fewer sessions"
    elif proxy_for(endpoint):
        advice = "check the server, and the proxy in HTTPS_PROXY or HTTP_PROXY (NO_PROXY skips it)"
    else:
        advice = "check that the server is running, and the host, the port and http or https"
    cause = redact(endpoint, str(error) or type(error).__name__)
    return ConnectFailed(
        f"cannot connect ({cause}); {advice}", permanent=permanent, endpoint=endpoint.url
    )


def rejected(
    endpoint: Endpoint, status: int, headers: Mapping[str, str], *, upgrading: bool = False
) -> RolloutError:
    """Return the error for an HTTP status. `upgrading` means that it answered a handshake."""
    error: RolloutError
    if status in (401, 403):
        error = AuthFailed(f"HTTP {status}; check the token or headers")
    elif status in (408, 429) or (status >= 500 and status != 501):
        why = "is limiting requests; use fewer sessions" if status == 429 else "is down or starting"
        error = ConnectFailed(
            f"HTTP {status}: the server {why}", retry_after=pause_asked(status, headers)
        )
    elif status == 407:
        error = AuthFailed("HTTP 407; put the proxy's user and password in HTTP_PROXY's URL")
    elif status == 413:
        error = ProtocolError("HTTP 413: the request is too big; send a smaller action")
    elif 300 <= status < 400:
        target = redact(endpoint, headers.get("location", "nowhere")).partition("?")[0][:200]
        error = ProtocolError(
            f"HTTP {status} to {target}; redirects are not followed, so give the final address"
        )
    else:
        error = ProtocolError(
            f"HTTP {status} where an OpenEnv server was expected; check the address and its path"
        )
    if upgrading and status in WITHOUT_WEBSOCKET:
        error.message += _NO_WEBSOCKET_ADVICE
        error.args = (error.message,)
    error.endpoint, error.status = endpoint.url, status
    return error


def pause_asked(status: int, headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait, from `Retry-After` or the Hub's `RateLimit` header."""
    if (seconds := seconds_in(headers.get("retry-after"))) is not None or status != 429:
        return seconds
    limits = [
        dict(re.findall(r";\s*([rt])=(\d{1,9})", each))
        for each in headers.get("ratelimit", "").split(",")
    ]
    spent = [float(each["t"]) for each in limits if "t" in each and not int(each.get("r", 0))]
    return max(spent, default=None)


def seconds_in(retry_after: str | None) -> float | None:
    """Return the wait that a `Retry-After` header asks for, as a number or as a date."""
    if not retry_after:
        return None
    try:
        if retry_after.replace(".", "", 1).isdecimal():
            return float(retry_after)
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
