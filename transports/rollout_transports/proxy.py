"""The proxy that the environment names for an address. Both transports use the same one."""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from .endpoint import Endpoint
from .errors import UsageError


def proxy_for(endpoint: Endpoint) -> str | None:
    """Its URL, which may hold a password and so is never shown."""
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
    """`urllib` compares only names, where curl and requests also take `10.0.0.0/8`."""
    for entry in listed.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False
