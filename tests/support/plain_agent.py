"""An agent for a harness that needs only the standard library, and so starts quickly."""

import json
from urllib.request import ProxyHandler, Request, build_opener


def play(context, note="Guess."):
    while not context.done:
        messages = [{"role": "system", "content": note}, {"role": "user", "content": context.text}]
        body = json.dumps({"model": context.model, "messages": messages}).encode()
        key = {"Authorization": f"Bearer {context.api_key}"}
        request = Request(f"{context.base_url}/chat/completions", body, key)
        with build_opener(ProxyHandler({})).open(request) as reply:
            context.step(context.parse(json.load(reply)["choices"][0]["message"]["content"]))
    return note
