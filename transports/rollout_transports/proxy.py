"""Finds the proxy that the environment variables name for an address, for both transports."""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from .endpoint import Endpoint
from .errors import UsageError


def proxy_for(endpoint: Endpoint) -> str | None:
    """Return the proxy's URL, or `None` for a direct connection.

    The URL may hold a password, so never show it. Raises `UsageError` if it is not HTTP(S).
    """
    address = endpoint.address
    if address.is_loopback or urllib.request.proxy_bypass(f"{address.host}:{address.port}"):
        return None
    proxies = urllib.request.getproxies()
    if _in_a_listed_network(address.host, proxies.get("no", "")):
        return None
    url = proxies.get("https" if address.tls else "http") or proxies.get("all")
    if not url:
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            login, at, place = parts.netloc.rpartition("@")
            colon = ":" if at and ":" not in login else ""  # websockets insists on a password
            return f"{parts.scheme}://{login}{colon}{at}{place}"
    except ValueError:
        pass
    raise UsageError(
        "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not of the form http(s)://host:port; "
        "fix it, or list this host in NO_PROXY",
        endpoint=endpoint.url,
    )


def _in_a_listed_network(host: str, listed: str) -> bool:
    """Match `host` against networks such as `10.0.0.0/8`, as curl does and `urllib` does not."""
    for entry in listed.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
