"""The APIs that an agent may call, by their paths under `/v1`."""

from collections.abc import Callable

from .call import Api
from .chat import ChatApi
from .messages import MessagesApi
from .responses import ResponsesApi

APIS: dict[str, Callable[[], Api]] = {
    "chat/completions": ChatApi,
    "responses": ResponsesApi,
    "messages": MessagesApi,
}
