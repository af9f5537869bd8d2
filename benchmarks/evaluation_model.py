"""A stand-in for a Chat Completions server, which answers at once and counts its calls.

Its move depends on every code in the chat, so a tool that drops a turn gets another score.
"""

import asyncio
import json
import re

_CODE = re.compile(rb"Code (\d{4})")
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def move(chat: bytes) -> int:
    return sum(map(int, _CODE.findall(chat))) % 10


def response(body: object, status: str = "200 OK") -> bytes:
    text = json.dumps(body)
    head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def completion(lever: int) -> bytes:
    message = {"role": "assistant", "content": json.dumps({"move": lever})}
    return response(
        {
            "id": "chatcmpl-0",
            "object": "chat.completion",
            "created": 0,
            "model": "stand-in",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 6, "total_tokens": 106},
        }
    )


COMPLETIONS = [completion(lever) for lever in range(10)]


class Model(asyncio.Protocol):
    calls = 0

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, whole, body = self.received.partition(b"\r\n\r\n")
        if not whole or ((length := _LENGTH.search(head)) and len(body) < int(length[1])):
            return
        self.received = b""
        if head.startswith(b"POST /v1/chat/completions "):
            Model.calls += 1
            self.transport.write(COMPLETIONS[move(body)])
        elif head.startswith(b"GET /v1/calls "):
            self.transport.write(response(Model.calls))
        else:
            self.transport.write(response({}, "404 Not Found"))


async def main() -> None:
    server = await asyncio.get_running_loop().create_server(Model, "127.0.0.1", 0)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.sleep(3600)  # bounds the life of a server whose benchmark was killed


if __name__ == "__main__":
    asyncio.run(main())
