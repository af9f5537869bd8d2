"""The flags of a model policy, and its first request in the terminal."""

import functools
import json
from typing import Any

import click

from ..agents.providers import PROVIDERS
from .options import COUNT, SECONDS, Command, json_object, parameters_of, with_options
from .terminal import out, plain


def _flag(name: str, help: str) -> Any:
    return click.option(name, is_flag=True, default=None, help=help)


def _count(name: str, help: str, least: int = 1) -> Any:
    return click.option(name, type=COUNT if least else click.IntRange(0), metavar="N", help=help)


def _choice(name: str, choices: str, help: str) -> Any:
    return click.option(name, type=click.Choice(choices.split()), help=help)


_OPTIONS = [
    click.option("--model", metavar="NAME", help="Play this model, in place of --policy."),
    click.option("--base-url", metavar="URL", help="The model's OpenAI-compatible endpoint."),
    click.option("--api-key-env", metavar="VAR", help="Holds its key. OpenAI's needs no naming."),
    click.option("--temperature", type=float, metavar="T", help="The model's temperature."),
    click.option("--top-p", type=float, metavar="P", help="The model's nucleus."),
    _count("--max-tokens", "The model's tokens in one turn."),
    click.option(
        "--system", metavar="TEXT", help="Put before the env's instructions to the model."
    ),
    click.option("--template", metavar="JINJA", help="Each user turn. Or MODULE:FUNCTION."),
    click.option("--template-file", metavar="FILE", help="The same, from a file."),
    _count("--history", "Keep only the last N turns in the chat.", least=0),
    _choice("--observations", "json text", "How the model is shown them.  [default: json]"),
    _flag("--show-metadata", "Show it an observation's metadata too."),
    _flag("--images", "Send it the images in observations and tool results."),
    _flag("--plain-text", "Send its reply as it is, where the action is one string."),
    _flag("--structured", "Hold its replies to the action's schema."),
    _count("--max-chars", "With --structured: the longest text in an action."),
    _count("--reprompts", "Tell it what was wrong and ask again, up to N times a step.", least=0),
    click.option(
        "--native-tools/--no-native-tools", default=None, help="Tool calls, or tools in the prompt."
    ),
    click.option(
        "--forfeit-reward", type=float, metavar="R", help="For a reply with no valid action."
    ),
    _count("--episode-tokens", "End an episode this many tokens after its first prompt."),
    _count("--run-tokens", "Stop the run after this many tokens. It can be resumed."),
    click.option(
        "--tokenizer", metavar="NAME", help="Send token ids, and keep those that come back."
    ),
    _choice(
        "--thinking", "keep strip", "With a tokenizer: earlier turns' reasoning.  [default: keep]"
    ),
    _count("--context-tokens", "With a tokenizer: the context, if the server does not say."),
    _flag("--logprobs", "Ask for logprobs, and store them."),
    _flag("--token-ids", "Ask for token ids, and store them."),
    click.option("--extra-body", metavar="JSON", help="More fields for each request to the model."),
    click.option("--model-seed", type=int, metavar="N", help="Seeds the model's sampling."),
    _count("--model-concurrency", "Requests to it at once.  [default: one for each episode]"),
    click.option(
        "--model-timeout", type=SECONDS, metavar="S", help="Seconds to wait for its reply."
    ),
    click.option(
        "--provider", type=click.Choice(list(PROVIDERS)), help="If its address does not say."
    ),
    _choice("--system-role", "system developer user", "The role of the instructions."),
    _choice("--max-tokens-field", "max_tokens max_completion_tokens", "Its name in a request."),
    click.option("--api-key-header", metavar="NAME", help="Send the key in this header."),
    click.option(
        "--model-ca-file",
        type=click.Path(exists=True, dir_okay=False),
        metavar="PEM",
        help="A private certificate authority for the model.",
    ),
]
MODEL_PARAMETERS = parameters_of(_OPTIONS)


def model_options(command: Command) -> Command:
    """Gives the command `model`, the keys of a policy's table that were given."""

    @functools.wraps(command)
    def wrapper(*arguments: Any, **options: Any) -> None:
        names = (str(each.name) for each in MODEL_PARAMETERS)
        given = {name.removeprefix("model_"): options.pop(name) for name in names}
        model = {key: value for key, value in given.items() if value is not None}
        if "extra_body" in model:
            model["extra_body"] = json_object(model["extra_body"], "--extra-body")
        command(*arguments, model=model, **options)

    return with_options(_OPTIONS, wrapper)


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
