"""The user's template for each user turn: Jinja, or a function."""

import inspect
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from rollout_envs.adapters.registry import load_object

NAMES = ("task", "meta", "observation", "turn", "metadata")


def compile_template(template: str | Callable[..., str] | None) -> Callable[..., str] | None:
    """It takes all of `NAMES` as keywords. Raises `ValueError` if the template is bad."""
    if isinstance(template, str) and re.fullmatch(r"[\w.]+:[\w.]+", template):
        template = load_object(template)
    if template is None or isinstance(template, str):
        return None if template is None else _jinja(template)
    parameters = inspect.signature(template).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return template
    for name, each in parameters.items():
        if name not in NAMES and each.default is each.empty:
            raise ValueError(f"its function takes {name}; use any of {', '.join(NAMES)}")
    return lambda **values: template(**{name: values[name] for name in NAMES if name in parameters})


@lru_cache(maxsize=64)
def _jinja(source: str) -> Callable[..., str]:
    from jinja2 import StrictUndefined, TemplateSyntaxError, meta
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class FieldsFirst(ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            """An observation's `items` is its field, and not the dict's method."""
            is_field = isinstance(obj, dict) and attribute in obj
            return obj[attribute] if is_field else super().getattr(obj, attribute)

    jinja = FieldsFirst(undefined=StrictUndefined)
    jinja.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    try:
        unknown = meta.find_undeclared_variables(jinja.parse(source)) - {*NAMES, *jinja.globals}
        compiled = jinja.from_string(source)
    except TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} is not Jinja ({error.message})") from None
    if unknown:
        raise ValueError(f"it uses {min(unknown)}, and has only {', '.join(NAMES)}")
    if not re.search(r"\{[{%]", source):
        raise ValueError(
            "it has no {{ observation }} or other field; for a file use --template-file"
        )
    return compiled.render
