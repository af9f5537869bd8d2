"""The flags of a model policy, and its first request in the terminal."""

import json
from typing import Any

import click

from ..models.providers import PROVIDERS
from .flags import gathered, option
from .terminal import out, plain


def _policy_table(**flags: Any) -> dict[str, Any]:
    """The keys of a policy's table that were given."""
    return {key.removeprefix("model_"): each for key, each in flags.items() if each is not None}


model_options = gathered(
    "model",
    _policy_table,
    option("--model NAME", "Play this model, in place of --policy."),
    option("--base-url URL", "The model's OpenAI-compatible endpoint."),
    option("--api-key-env VAR", "Holds its key. OpenAI's needs no naming."),
    option("--temperature T", "The model's temperature.", type=float),
    option("--top-p P", "The model's nucleus.", type=float),
    option("--max-tokens N", "The model's tokens in one turn."),
    option("--system TEXT", "Put before the env's instructions to the model."),
    option("--template JINJA", "Each user turn. Or MODULE:FUNCTION."),
    option("--template-file FILE", "The same, from a file."),
    option("--history N", "Keep only the last N turns in the chat.", type=click.IntRange(0)),
    option("--observations [json|text]", "How the model is shown them.  [default: json]"),
    option("--show-metadata", "Show it an observation's metadata too.", default=None),
    option("--images", "Send it the images in observations and tool results.", default=None),
    option(
        "--plain-text", "Send its reply as it is, where the action is one string.", default=None
    ),
    option("--structured", "Hold its replies to the action's schema.", default=None),
    option("--max-chars N", "With --structured: the longest text in an action."),
    option(
        "--reprompts N",
        "Tell it what was wrong and ask again, up to N times a step.",
        type=click.IntRange(0),
    ),
    option("--native-tools/--no-native-tools", "Tool calls, or tools in the prompt.", default=None),
    option("--forfeit-reward R", "For a reply with no valid action."),
    option("--episode-tokens N", "End an episode this many tokens after its first prompt."),
    option("--run-tokens N", "Stop the run after this many tokens. It can be resumed."),
    option("--tokenizer NAME", "Send token ids, and keep those that come back."),
    option(
        "--thinking [keep|strip]", "With a tokenizer: earlier turns' reasoning.  [default: keep]"
    ),
    option("--context-tokens N", "With a tokenizer: the context, if the server does not say."),
    option("--logprobs", "Ask for logprobs, and store them.", default=None),
    option("--token-ids", "Ask for token ids, and store them.", default=None),
    option("--extra-body JSON", "More fields for each request to the model."),
    option("--model-seed N", "Seeds the model's sampling.", type=int),
    option("--model-concurrency N", "Requests to it at once.  [default: one for each episode]"),
    option("--model-timeout S", "Seconds to wait for its reply."),
    option(f"--provider [{'|'.join(PROVIDERS)}]", "If its address does not say."),
    option("--system-role [system|developer|user]", "The role of the instructions."),
    option("--max-tokens-field [max_tokens|max_completion_tokens]", "Its name in a request."),
    option("--api-key-header NAME", "Send the key in this header."),
    option("--model-ca-file PEM", "A private certificate authority for the model."),
)


def show_request(request: dict[str, Any]) -> None:
    rest = dict(request)
    parts = [(each["role"], each["content"]) for each in rest.pop("messages", ())]
    if "text" in rest:
        parts.append((f"{len(rest.pop('prompt')):,} tokens", rest.pop("text")))
    if rest:
        parts.append(("the rest of the request", json.dumps(rest, indent=2, ensure_ascii=False)))
    for title, content in parts:
        out.print(plain(f"[{title}]", "bold"))
        for part in [{"text": content}] if isinstance(content, str) else content:
            out.print(plain(part.get("text", "(an image)")), soft_wrap=True)
        out.print()
