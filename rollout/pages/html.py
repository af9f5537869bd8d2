"""One self-contained page from a template. It loads nothing and runs only our own script."""

import base64
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from .files import replacing


@functools.cache
def templates(package: str = "rollout.pages") -> jinja2.Environment:
    """The templates in `package`'s `templates` folder, and the shared ones."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(package), jinja2.PackageLoader("rollout.pages")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def save_page(path: Path, page: str) -> None:
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def render_page(package: str, name: str, /, **context: Any) -> str:
    """Render `name`.html, which extends base.html, with `name`.css and each `name`*.js, in order.

    The page's policy admits those by their hashes, so `style` attributes have no effect. A
    `live` page may ask its own server for more.
    """
    environment = templates(package)

    def assets(*names: str) -> Markup:
        assert environment.loader is not None
        found = [each for each in names if each in environment.list_templates()]
        return Markup("".join(environment.loader.get_source(environment, n)[0] for n in found))

    scripts = [
        each for each in environment.list_templates() if re.fullmatch(rf"{name}.*\.js", each)
    ]
    style, script = assets("base.css", f"{name}.css"), assets(*scripts)
    policy = (
        f"default-src 'none'; style-src {_hashed(style)}; script-src {_hashed(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    ) + "; connect-src 'self'" * bool(context.get("live"))
    return environment.get_template(f"{name}.html").render(
        context, style=style, script=script, content_policy=policy
    )


def _hashed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
