"""What differs between the servers that speak OpenAI's API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Provider:
    """The ways in which one provider's API departs from the usual."""

    hosts: tuple[str, ...] = ()
    """The suffixes of its host names. A self-hosted server gives its name in `/v1/models`."""
    key_header: str | None = None
    """The header for the API key, if that is not sent as a bearer token."""
    max_tokens_field: str = "max_tokens"
    takes_schemas: bool = True
    """Whether it takes a JSON schema. If not, `structured` asks only for some JSON object."""
    ignores: tuple[str, ...] = ()
    """The fields of a request that it accepts and does nothing with."""
    reserved_tokens: int = 0
    """How much of its context a request may not ask for."""
    counts_max_tokens: bool = False
    """Whether its rate limit counts a reply as `max_tokens`, however short it turns out."""
    cache_field: Literal["cache_salt", "cache_prompt"] | None = None
    """The field of a request that controls its prefix cache."""

    def fields_for_weights(self, weights: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that keep a prefix that other weights computed from being reused."""
        if self.cache_field == "cache_salt":
            return {"cache_salt": f"{body.get('cache_salt') or ''}{weights}"}
        return {self.cache_field: False} if self.cache_field else {}  # it has no salt


PROVIDERS: dict[str, Provider] = {
    "openai": Provider(
        hosts=("api.openai.com",), max_tokens_field="max_completion_tokens", counts_max_tokens=True
    ),
    "azure": Provider(
        hosts=(".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com"),
        key_header="api-key",
        max_tokens_field="max_completion_tokens",
        counts_max_tokens=True,
    ),
    "anthropic": Provider(
        hosts=("api.anthropic.com",),
        ignores=("response_format", "seed", "logprobs", "reasoning_effort"),
    ),
    "openrouter": Provider(),
    "deepseek": Provider(hosts=("api.deepseek.com",), takes_schemas=False),
    "vllm": Provider(cache_field="cache_salt"),
    "sglang": Provider(reserved_tokens=2, cache_field="cache_salt"),
    "llamacpp": Provider(cache_field="cache_prompt"),
}
# The `code`, `type` or `param` of an error that means a full context.
_FULL_CODES = ("context_length_exceeded", "exceed_context_size_error", "input_tokens", "input_text")
_FULL_MESSAGES = (
    r"(model|endpoint)'s (maximum )?(context|prompt) length",  # vLLM, SGLang, DeepSeek and others
    r"prompt \(length \d+\) .*longer than the maximum model length",  # vLLM, with images
    r"^Input length .* maximum allowed length",  # SGLang
    r"prompt is too long|exceed context limit",  # Anthropic
    r"input token count .*exceeds the maximum",  # Gemini
    r"ContextWindowExceededError",  # LiteLLM
)
# Patterns in a server's error message, each with the setting that fixes that error.
_REMEDIES = {
    r"max_completion_tokens.{0,40}instead|max_tokens\b.{0,60}\bmax_completion_tokens": (
        "set --max-tokens-field max_completion_tokens (max_tokens_field=)"
    ),
    r"(unrecognized|unknown|extra).{0,80}max_completion_tokens": (
        "set --max-tokens-field max_tokens (max_tokens_field=)"
    ),
    r"v1/responses": 'set --api responses (api="responses")',
    r"(system|developer)\W+(role|message|instruction)|role.{0,80}system|roles must alternate": (
        "set --system-role user, or developer (system_role=)"
    ),
    r"\bseed\b": "leave out --model-seed (seed=)",
    r"max_(completion_)?tokens": "lower --max-tokens (max_tokens=), or leave it out",
    r"image|multi-?modal": "leave out --images (images=)",
    r"logprobs": "leave out --logprobs (logprobs=)",
    r"reasoning_effort": "leave reasoning_effort out of --extra-body (extra_body=)",
    r"response_format|json_schema": "leave out --structured (structured=)",
    r"\btools?\b|tool.choice": "set --no-native-tools (native_tools=False)",
}


def provider_at(host: str, named: str | None) -> Provider:
    """Return the provider that the user named, or the one at this host, or a generic one."""
    at_host = (each for each in PROVIDERS.values() if each.hosts and host.endswith(each.hosts))
    return PROVIDERS[named] if named else next(at_host, Provider())


def means_a_full_context(error: Mapping[str, Any]) -> bool:
    """Return whether an error is any provider's for a full context, since a proxy may relay it."""
    if any(error.get(each) in _FULL_CODES for each in ("code", "type", "param")):
        return True
    return bool(
        re.search("|".join(_FULL_MESSAGES), str(error.get("message"))[:2000], re.IGNORECASE)
    )


def remedy_for(message: str) -> str:
    """Return advice for the user on a server's error message."""
    fitting = (fix for words, fix in _REMEDIES.items() if re.search(words, message, re.IGNORECASE))
    return next(fitting, "check the model's name, its options and base_url")
