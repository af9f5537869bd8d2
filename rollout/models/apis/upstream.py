"""Puts a request in the form of the API that the model's server is asked through."""

from typing import Any

from ..completion import ChatCompletion


def route(api: str, body: dict[str, Any]) -> tuple[str, dict[str, Any], type[ChatCompletion]]:
    """Return the path, the body and the reply's type for a Chat Completions body under `api`."""
    return "/v1/chat/completions", body, ChatCompletion
