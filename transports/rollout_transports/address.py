"""Parses server addresses and Space ids in the forms that people type."""

import ipaddress
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote, unquote, urlsplit

from .errors import UsageError

_FORMS = (
    "use http(s)://host[:port], host:port, owner/space, ./folder, gym:ID, builtin:NAME or "
    "docker:IMAGE"
)
_SCHEMES = ("http", "https", "ws", "wss")
_TLS_DOMAINS = (".hf.space", ".modal.run", ".modal.direct")
_SPACE_ID = r"(?P<id>[A-Za-z0-9][\w-]*/[\w.-]+)"
_SPACE = re.compile(rf"{_SPACE_ID}/?", re.ASCII)
_SPACE_PAGE = re.compile(
    rf"(https?://)?(www\.)?(huggingface\.co|hf\.co)/spaces/{_SPACE_ID}([/?#].*)?", re.ASCII
)


def space_id(text: str) -> str | None:
    """Return `owner/name` if the text is a Hugging Face Space's id or page, or else `None`."""
    match = _SPACE_PAGE.fullmatch(text) or _SPACE.fullmatch(text)
    return match["id"] if match and not text.startswith("localhost/") else None


@dataclass(frozen=True)
class Address:
    """A server's root URL, without a trailing slash or `/ws`. Its query and login are not shown."""

    tls: bool
    host: str
    port: int
    prefix: str
    query: str = field(repr=False)
    login: str | None = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse a URL or `host:port`. Raise `UsageError` if it is neither."""
        bare = not re.match(r"[^/?@]*://", text)
        shown = re.sub(r"^([^/?@]*://)?.*@|[?#].*", r"\1", text, flags=re.DOTALL)[:200]
        try:
            parts = urlsplit(f"http://{text}" if bare else text)
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            text.encode()  # a lone surrogate is a ValueError too
        except ValueError:
            raise UsageError(f"{shown!r} has a bad host or port; {_FORMS}") from None
        if host.isdecimal() or (port and not host):
            fix = f"127.0.0.1:{port or host}"
            raise UsageError(f"{shown!r} has no host; for this machine write {fix}")
        mistyped = host in _SCHEMES or port == 0 or not re.fullmatch(r"\w[\w.:%-]*|::.*", host)
        if parts.scheme not in _SCHEMES or mistyped:
            raise UsageError(f"{shown!r} is not an address; {_FORMS}")
        tls = parts.scheme in ("https", "wss") or (
            bare and (port == 443 or host.endswith(_TLS_DOMAINS))
        )
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        login = f"{user}:{password}" if user or password else None
        prefix = quote(parts.path.rstrip("/").removesuffix("/ws"), safe="/%:@+,;=")
        query = quote(parts.query, safe="/%:@+,;=&")
        return cls(tls, host, port or (443 if tls else 80), prefix, query, login)

    @cached_property
    def is_loopback(self) -> bool:
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return ip.is_loopback or ip.is_unspecified  # uvicorn prints 0.0.0.0, and people paste it

    @property
    def is_space(self) -> bool:
        return self.host.endswith(".hf.space")

    @property
    def is_secure(self) -> bool:
        """Whether credentials can be sent there safely."""
        return self.tls or self.is_loopback

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    def url(self, path: str, *, scheme: str = "http", query: str = "") -> str:
        query = "&".join(filter(None, [self.query, query]))
        root = f"{scheme}{'s' * self.tls}://{self.authority}{self.prefix}"
        return f"{root}{path}?{query}" if query else root + path

    def __str__(self) -> str:
        return self.url("").partition("?")[0]
