"""The environment variables through which an agent finds its model, without the real key."""

import os
import warnings
from collections.abc import Collection, Mapping

from rollout_transports.auth import is_secret
from rollout_transports.errors import UsageError
from rollout_transports.redaction import distinctive_secrets, known_secrets

from .context import AgentContext

_LOOPBACK = "127.0.0.1"
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
# The SDKs would send these beside the episode's key, or in place of it.
_OTHER_LOGINS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "OPENAI_CUSTOM_HEADERS")


def variables_for(context: AgentContext) -> dict[str, str]:
    """Return the variables that give a command its episode's addresses."""
    return {
        **dict.fromkeys(_KEYS, context.api_key),
        "OPENAI_BASE_URL": context.base_url,
        "OPENAI_API_BASE": context.base_url,  # for LiteLLM and LangChain
        "ANTHROPIC_BASE_URL": context.base_url.removesuffix("/v1"),
        "ROLLOUT_MCP_URL": context.mcp_url,
        "ROLLOUT_MODEL": context.model,
    }


def inherited_variables(passed: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """Return this process's variables without the secrets, apart from those that are `passed`.

    Raises `UsageError` if one of those is unset, or holds one of the model's `keys`.
    """
    for name in passed:
        if name not in os.environ:  # not echoed, since a common slip is to give the value itself
            raise UsageError("a variable that agent_env names is unset; export it")
        if name in _KEYS or _holds(os.environ[name], keys):
            raise UsageError(
                f"{name} is for the model's key, and the agent gets a key of its own; "
                "leave it out of --agent-env (agent_env=)"
            )
    secrets = {*keys, *distinctive_secrets(known_secrets())}
    withheld = {
        name
        for name, value in os.environ.items()
        if value and name not in passed
        if name in _OTHER_LOGINS or is_secret(name, value) or _holds(value, secrets)
    }
    # Ray sets its own in each actor, and the agent has no use for those or for the model's keys.
    wanted = (name for name in withheld - {*_KEYS} if not name.startswith("RAY_"))
    if names := sorted(name for name in wanted if not _holds(os.environ[name], keys)):
        fix = "if it needs one, add --agent-env NAME (agent_env=)"
        warnings.warn(f"the agent is not given {', '.join(names)}; {fix}", stacklevel=1)
    kept = {name: value for name, value in os.environ.items() if name not in withheld}
    # That SDK would send each transcript to OpenAI, with a key that is not valid there.
    return {"OPENAI_AGENTS_DISABLE_TRACING": "1"} | kept | loopback_exemption(kept)


def loopback_exemption(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the changes that keep an agent's requests away from a proxy in the `variables`."""
    proxied = any(variables.get(name) for name in variables if _names_a_proxy(name))
    exempt = variables.get("no_proxy") or variables.get("NO_PROXY") or ""
    if not proxied or exempt == "*" or _LOOPBACK in exempt.split(","):
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{_LOOPBACK}".lstrip(","))


def _names_a_proxy(name: str) -> bool:
    return name.lower() in ("http_proxy", "https_proxy", "all_proxy")


def _holds(value: str, secrets: Collection[str]) -> bool:
    """Return whether the value is a secret, or has in it one that is not also an ordinary word."""
    inside = distinctive_secrets(each for each in secrets if each in value)
    return bool(inside) or value.strip() in secrets
