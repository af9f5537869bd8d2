"""The user's template for each user turn: Jinja, or a function."""

import inspect
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from rollout_envs.adapters.registry import load_object
from rollout_transports.errors import UsageError

_VARIABLES = ("task", "meta", "observation", "turn", "metadata")


def compile_template(template: str | Callable[..., str] | None) -> Callable[..., str] | None:
    """Return a function of all the `_VARIABLES`. Raises `UsageError` for a bad template."""
    if isinstance(template, str) and re.fullmatch(r"[\w.]+:[\w.]+", template):
        template = load_object(template)
    if template is None:
        return None
    if isinstance(template, str):
        return _compile_jinja(template)
    parameters = inspect.signature(template).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return template
    for name, each in parameters.items():
        if name not in _VARIABLES and each.default is each.empty:
            raise UsageError(
                f"the template function takes {name}; use any of {', '.join(_VARIABLES)}"
            )
    return lambda **values: template(
        **{name: values[name] for name in _VARIABLES if name in parameters}
    )


@lru_cache(maxsize=64)
def _compile_jinja(source: str) -> Callable[..., str]:
    from jinja2 import StrictUndefined, TemplateSyntaxError, meta
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class FieldsFirst(ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            """Prefer a field, so that `observation.items` is not the dict's method."""
            is_field = isinstance(obj, dict) and attribute in obj
            return obj[attribute] if is_field else super().getattr(obj, attribute)

    jinja = FieldsFirst(undefined=StrictUndefined)
    jinja.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    try:
        unknown = meta.find_undeclared_variables(jinja.parse(source)) - {
            *_VARIABLES,
            *jinja.globals,
        }
        compiled = jinja.from_string(source)
    except TemplateSyntaxError as error:
        raise UsageError(f"template: line {error.lineno} is not Jinja ({error.message})") from None
    if unknown:
        raise UsageError(f"the template uses {min(unknown)}, and has only {', '.join(_VARIABLES)}")
    if not re.search(r"\{[{%]", source):
        raise UsageError(
            "the template has no {{ observation }} or other field; for a file use --template-file"
        )
    return compiled.render
