"""What differs between the servers that speak OpenAI's API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

ProviderName: TypeAlias = Literal[
    "openai", "azure", "openrouter", "deepseek", "vllm", "sglang", "llamacpp"
]


@dataclass(frozen=True, kw_only=True)
class Provider:
    hosts: tuple[str, ...] = ()
    """The ends of its host names. Our own servers give their name in `/v1/models`."""
    key_header: str | None = None
    """In place of a bearer token."""
    max_tokens_field: str = "max_tokens"
    takes_schemas: bool = True
    """If not, `structured` can only ask for some JSON object."""
    full_codes: tuple[str, ...] = ()
    """The `code`, `type` or `param` of an error that means a full context."""
    full_words: str | None = None
    """For a server that has no code for that."""
    flat_errors: bool = False
    """Whether an error's fields are at the top of the reply. Its words count only then."""
    ids_path: str = "/v1/completions"
    """Where it takes token ids, with the two below."""
    ids_fields: Mapping[str, Any] = field(
        default_factory=lambda: {"return_token_ids": True, "logprobs": 1}
    )
    schema_field: str = "response_format"


FLAT = "flat"
"""Added to the fields of such an error."""
_LENGTH = r"^This (model|endpoint)'s maximum context length is"
PROVIDERS: dict[str, Provider] = {
    "openai": Provider(
        hosts=("api.openai.com",),
        max_tokens_field="max_completion_tokens",
        full_codes=("context_length_exceeded",),
    ),
    "azure": Provider(hosts=(".openai.azure.com", ".services.ai.azure.com"), key_header="api-key"),
    "openrouter": Provider(hosts=("openrouter.ai",), full_words=_LENGTH),
    "deepseek": Provider(hosts=("api.deepseek.com",), takes_schemas=False, full_words=_LENGTH),
    "vllm": Provider(full_codes=("input_tokens", "input_text")),
    "sglang": Provider(
        full_words=r"context length|^Input length .* maximum allowed length", flat_errors=True
    ),
    "llamacpp": Provider(
        full_codes=("exceed_context_size_error",),
        ids_path="/completion",
        ids_fields={"return_tokens": True, "n_probs": 1},
        schema_field="json_schema",
    ),
}
# The words of a refusal, and the setting that mends it.
_REMEDIES = {
    r"max_completion_tokens.{0,40}instead|max_tokens\b.{0,60}\bmax_completion_tokens": (
        "set --max-tokens-field max_completion_tokens (max_tokens_field=)"
    ),
    r"(system|developer)\W+(role|message|instruction)|role.{0,80}system|roles must alternate": (
        "set --system-role user, or developer (system_role=)"
    ),
    r"\bseed\b": "leave out --model-seed (seed=)",
    r"max_(completion_)?tokens": "lower --max-tokens (max_tokens=), or leave it out",
    r"image|multi-?modal": "leave out --images (images=)",
    r"response_format|json_schema": "leave out --structured (structured=)",
    r"\btools?\b|tool.choice": "set --no-native-tools (native_tools=False)",
}


def provider_at(host: str, named: str | None) -> Provider:
    at_host = (each for each in PROVIDERS.values() if each.hosts and host.endswith(each.hosts))
    return PROVIDERS[named] if named else next(at_host, Provider())


def means_a_full_context(error: Mapping[str, Any]) -> bool:
    """By any provider's sign, since a proxy may stand before it."""
    codes, said = [error.get(each) for each in ("code", "type", "param")], str(error.get("message"))
    if error.get("param") in ("max_tokens", "max_completion_tokens"):
        return False
    return any(
        any(code in each.full_codes for code in codes)
        or (
            each.full_words
            and (FLAT in error or not each.flat_errors)
            and re.search(each.full_words, said[:2000], re.IGNORECASE)
        )
        for each in PROVIDERS.values()
    )


def remedy_for(said: str) -> str:
    """Only advice. It decides nothing."""
    fitting = (fix for words, fix in _REMEDIES.items() if re.search(words, said, re.IGNORECASE))
    return next(fitting, "check the model's name, its options and base_url")
