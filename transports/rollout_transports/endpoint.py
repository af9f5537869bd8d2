"""`Endpoint`: the address of an env server, and the credentials to send to it."""

import base64
import copy
import re
import socket
import ssl
from collections.abc import Mapping
from os import PathLike
from typing import Any
from urllib.parse import parse_qsl

from pydantic import SecretStr

from .address import Address, space_id
from .auth import hub_token, is_secret, mask_secrets, modal_headers, reveal, split_headers
from .errors import UsageError
from .lifecycle import Lifecycle
from .redaction import redacted, remember, remembered

_LAUNCHED = re.compile(r"builtin:|docker:(?!\d+(/|$))")  # docker:8000 is a host and a port


class Endpoint:
    """One env server, for when a URL alone is not enough: it adds credentials and a limit.

    Args:
        url: A URL, `host:port`, `owner/space`, `builtin:NAME` or `docker:IMAGE`.
        headers: Sent with every request.
        token: Sent as a bearer token.
        max_sessions: The most sessions to hold there.
        modal: Add Modal's key and secret from the environment.
        ca_file: A private certificate authority, in PEM.

    Raises:
        UsageError: An argument is bad, or credentials would go over neither TLS nor loopback.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str | SecretStr] | None = None,
        token: str | SecretStr | None = None,
        max_sessions: int | None = None,
        modal: bool = False,
        ca_file: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(url, str):
            raise UsageError(f"an endpoint is a string or an Endpoint, not {type(url).__name__}")
        if max_sessions is not None and not (
            hasattr(max_sessions, "__index__") and max_sessions >= 1
        ):
            raise UsageError(f"max_sessions is {max_sessions!r}; use 1 or more, or leave it out")
        if not isinstance(headers, Mapping | None):
            raise UsageError("headers must be a dict of names and values")
        self.max_sessions = max_sessions
        self.ca_file = ca_file
        self._lifecycle: Lifecycle | None = None
        self.label: str | None = None
        """A name to show in place of the address, as for a hosted env on a random port."""
        self._login_machine: str | None = None
        self._headers: dict[str, str] = {}
        self._secrets: set[str] = set()
        token = reveal(token or "").strip().removeprefix("Bearer ")
        self._add_headers({"Authorization": f"Bearer {token}"} if token else {})
        self._add_headers(headers or {})
        self._add_headers(modal_headers(required=True) if modal else {})
        self._set_url(url.strip())
        self._require_safe_for_secrets()

    def _add_headers(self, headers: Mapping[str, str | SecretStr]) -> None:
        """Add headers, but keep any that is already there, whatever its case."""
        plain, secrets = split_headers(headers)
        taken = {name.lower() for name in self._headers}
        self._headers = self._headers | {n: v for n, v in plain.items() if n.lower() not in taken}
        self._secrets = self._secrets | secrets

    def _set_url(self, url: str) -> None:
        space = space_id(url)
        self._address = address = None if space or _LAUNCHED.match(url) else Address.parse(url)
        self.url = self.label or str(address or space or url)
        """The address in its normal form, which is safe to show and store."""
        if address and address.login:
            basic = base64.b64encode(address.login.encode()).decode()
            self._add_headers({"Authorization": f"Basic {basic}"})
            user, _, password = address.login.partition(":")
            self._secrets = self._secrets | {password or user}
        if address:
            pairs = parse_qsl(address.query)
            self._secrets = self._secrets | {v for name, v in pairs if is_secret(name, v)}

    def _require_safe_for_secrets(self) -> None:
        remember(self._secrets)
        address = self._address
        if address and self._secrets and not address.is_secure:
            raise UsageError(
                "credentials would travel unencrypted; use https:// or tunnel to loopback",
                endpoint=self.url,
            )

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r})"

    @property
    def address(self) -> Address:
        """The parsed address. Raises `UsageError` for a server that a pool has yet to start."""
        if self._address is None:
            raise UsageError(
                "this has no address until a pool starts it; give a URL", endpoint=self.url
            )
        return self._address

    @property
    def is_space(self) -> bool:
        """Whether the URL is a Space's id or a Space's own host."""
        return self._address.is_space if self._address else space_id(self.url) is not None

    @property
    def lifecycle(self) -> Lifecycle:
        """Whether the server is up. That is known only of one that a pool started."""
        return self._lifecycle or Lifecycle()

    @property
    def secrets(self) -> set[str]:
        """The texts that must not be shown: credentials, and the values of the URL's query."""
        query = self._address.query if self._address else ""
        if not query:
            return set(self._secrets)
        values = (value for _, value in parse_qsl(query))
        as_sent = (pair.partition("=")[2] for pair in query.split("&"))
        return {*self._secrets, query, *values, *as_sent}

    def request_headers(self) -> dict[str, str]:
        """Return the headers for a request that is sent now."""
        # A saved OAuth token expires, so read it again, but never another machine's login.
        machine = self._login_machine
        if machine and machine == socket.gethostname() and (token := hub_token()):
            renewed, secrets = split_headers({"Authorization": f"Bearer {token}"})
            self._headers = self._headers | renewed
            self._secrets = self._secrets | secrets
            remember(secrets)
        return dict(self._headers)

    def derive(
        self,
        *,
        url: str | None = None,
        headers: Mapping[str, str | SecretStr] | None = None,
        ca_file: str | PathLike[str] | None = None,
        lifecycle: Lifecycle | None = None,
        label: str | None = None,
    ) -> "Endpoint":
        """Return a copy with these changes, under the same rule for credentials.

        A copy with a `label` is shown as that at any address. Copies share a `lifecycle`, unless
        they are pickled.
        """
        derived = copy.copy(self)
        derived.ca_file, derived._lifecycle = ca_file or self.ca_file, lifecycle or self._lifecycle
        if label:
            derived.url = derived.label = label
        derived._add_headers(headers or {})
        if url:
            derived._set_url(url)
        derived._require_safe_for_secrets()
        return derived

    def with_hub_login(self) -> "Endpoint":
        """Return a copy that sends this machine's Hugging Face token, unless it has a token."""
        if "authorization" in map(str.lower, self._headers):
            return self
        derived = self.derive(headers={"Authorization": f"Bearer {hub_token()}"})
        derived._login_machine = socket.gethostname()
        return derived


def tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    """Return a context that verifies the server, or `None` if the address has no TLS."""
    if not endpoint.address.tls:
        return None
    try:
        return ssl.create_default_context(cafile=endpoint.ca_file)
    except OSError as error:
        raise UsageError(
            f"cannot load ca_file {endpoint.ca_file} ({error}); give a PEM file",
            endpoint=endpoint.url,
        ) from None


def redact(endpoint: Endpoint, text: str) -> str:
    """Remove our secrets from a server's text, since error pages often echo the request."""
    return mask_secrets(text, endpoint.secrets | remembered())


def redact_json(endpoint: Endpoint, value: Any) -> Any:
    """Apply `redact` to every string in a decoded reply."""
    return redacted(value, endpoint.secrets | remembered())
