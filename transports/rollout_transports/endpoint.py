"""Where an env is, and the credentials that go there."""

import base64
import copy
import ssl
from collections.abc import Mapping
from os import PathLike
from urllib.parse import parse_qsl

from pydantic import SecretStr

from .address import Address, space_id
from .auth import modal_headers, split_headers
from .errors import UsageError

_LAUNCHED = ("builtin:", "docker:")
_SHORTEST_SECRET = 6  # blanking out anything shorter would garble ordinary words


class Endpoint:
    """One env server.

    `token` is sent as a bearer token, and `modal=True` adds Modal's pair from the environment.
    `max_sessions` caps the sessions held there. `ca_file` names a private certificate authority.
    Credentials are refused unless the address is TLS or loopback.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str | SecretStr] | None = None,
        token: str | None = None,
        max_sessions: int | None = None,
        modal: bool = False,
        ca_file: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(url, str):
            raise UsageError(f"an endpoint is a string or an Endpoint, not {type(url).__name__}")
        if max_sessions is not None and max_sessions < 1:
            raise UsageError(f"max_sessions is {max_sessions}; use 1 or more, or leave it out")
        if modal and not modal_headers():
            raise UsageError("Modal auth needs MODAL_PROXY_KEY and MODAL_PROXY_SECRET; set both")
        self.max_sessions = max_sessions
        self._ca_file = ca_file
        self._headers: dict[str, str] = {}
        self._secrets: set[str] = set()
        bearer = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._point_at(
            url.strip(), {**(modal_headers() if modal else {}), **(headers or {}), **bearer}
        )

    def _point_at(self, url: str, headers: Mapping[str, str | SecretStr]) -> None:
        space = space_id(url)
        address = None if space or url.startswith(_LAUNCHED) else Address.parse(url)
        if address and address.login:
            basic = base64.b64encode(address.login.encode()).decode()
            headers = {"Authorization": f"Basic {basic}", **headers}
        plain, secrets = split_headers(headers)
        self._address = address
        self._headers = self._headers | plain
        self._secrets = self._secrets | secrets
        self.url = str(address or space or url)
        """The address in its normal form, which is safe to show and store."""
        if address and self._secrets and not address.keeps_secrets:
            raise UsageError(
                "credentials would travel unencrypted; use https:// or tunnel to loopback",
                endpoint=self.url,
            )

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r})"


# What the other modules need from an endpoint, kept off the public class.


def address_of(endpoint: Endpoint) -> Address:
    if endpoint._address is None:
        raise UsageError(
            "this has no address until a pool starts it; give a URL", endpoint=endpoint.url
        )
    return endpoint._address


def headers_of(endpoint: Endpoint) -> dict[str, str]:
    return dict(endpoint._headers)


def derive(
    endpoint: Endpoint, *, url: str | None = None, headers: Mapping[str, str] | None = None
) -> Endpoint:
    """A copy at another address or with more headers, under the same rule for credentials."""
    derived = copy.copy(endpoint)
    here = endpoint._address.url("") if endpoint._address else endpoint.url
    derived._point_at(url or here, headers or {})
    return derived


def tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not address_of(endpoint).tls:
        return None
    try:
        return ssl.create_default_context(cafile=endpoint._ca_file)
    except OSError as error:
        raise UsageError(
            f"cannot load ca_file {endpoint._ca_file} ({error}); give a PEM file",
            endpoint=endpoint.url,
        ) from None


def redact(endpoint: Endpoint, text: str) -> str:
    """Blank out our secrets in a server's words, since error pages often echo the request."""
    query = endpoint._address.query if endpoint._address else ""
    secrets = {*endpoint._secrets, query, *(value for _, value in parse_qsl(query))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
