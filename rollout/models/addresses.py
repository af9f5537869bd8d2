"""Turns `base_url` into endpoints, each with the API key only if that may be sent there."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from pydantic import SecretStr

from rollout_transports.address import Address
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError

from ..options import ServerOptions
from .providers import provider_at

BaseUrl: TypeAlias = str | Endpoint | Sequence[str | Endpoint]
"""The address of a model's server, or a list with the address of each of its replicas."""

_MOST_REPLICAS = 1024


def endpoints_for(base_url: BaseUrl, options: ServerOptions) -> list[Endpoint]:
    """Return each replica's endpoint, with the API key and certificate authority in the options.

    Raises `UsageError` for no address, a bad or repeated one, or addresses of several providers.
    """
    given: Any = base_url if isinstance(base_url, list | tuple) else [base_url]
    if not 0 < len(given) <= _MOST_REPLICAS:
        raise UsageError(f"base_url has {len(given):,} addresses; give 1 to {_MOST_REPLICAS:,}")
    endpoints, seen = [_endpoint_for(each, options) for each in given], set()
    for endpoint in endpoints:
        if (root := root_of(endpoint.address)) in seen:
            raise UsageError(f"base_url has {endpoint.url} twice; give each replica once")
        seen.add(root)
    if len({provider_at(each.address.host, options.provider) for each in endpoints}) > 1:
        raise UsageError(
            "base_url has the addresses of different providers, whose requests differ; give "
            "replicas of one server, or name their API with --provider (provider=)"
        )
    return endpoints


def urls_of(endpoints: Sequence[Endpoint]) -> str | list[str]:
    """Return the address as it may be shown and stored, or a sorted list if there are several."""
    return sorted(each.url for each in endpoints) if len(endpoints) > 1 else endpoints[0].url


def root_of(address: Address) -> tuple[bool, str, int, str]:
    """Return the TLS flag, host, port and base path of an API's address."""
    path = address.prefix.removesuffix("/chat/completions") if address.prefix else "/v1"
    return address.tls, address.host, address.port, path


def _endpoint_for(base_url: str | Endpoint, options: ServerOptions) -> Endpoint:
    endpoint = base_url if isinstance(base_url, Endpoint) else Endpoint(base_url)
    endpoint = endpoint.derive(ca_file=options.ca_file) if options.ca_file else endpoint
    variable, address = options.api_key_env, endpoint.address
    key = os.environ.get(variable or "", "").strip()
    if "api_key_env" not in options.model_fields_set:
        key = key if address.is_secure and _takes_openai_key(address) else ""
    elif variable and not key:
        # Not echoed: a common slip is to give the key itself in place of its variable's name.
        raise UsageError("the variable named by api_key_env is unset or empty; export it")
    # Azure takes an API key in its own header, but an Entra token (a JWT) as a bearer token.
    usual = provider_at(address.host, options.provider).key_header
    header = options.api_key_header or (None if key.startswith("eyJ") else usual)
    headers = {header: SecretStr(key)} if header else {"Authorization": SecretStr(f"Bearer {key}")}
    return endpoint.derive(headers=headers) if key else endpoint


def _takes_openai_key(address: Address) -> bool:
    """Return whether this is OpenAI's address, or the one in `OPENAI_BASE_URL`."""
    with suppress(UsageError):
        named = Address.parse(os.environ.get("OPENAI_BASE_URL", ""))
        if root_of(named) == root_of(address):
            return True
    return f".{address.host}".endswith(".api.openai.com")
