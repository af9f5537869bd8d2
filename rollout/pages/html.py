"""Renders self-contained HTML pages, which load nothing and run only their own script."""

import base64
import fnmatch
import functools
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from .files import atomic_write


@functools.cache
def templates(package: str = "rollout.pages") -> jinja2.Environment:
    """Return the templates in `package`'s `templates` folder, followed by the shared ones."""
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
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def render_page(package: str, name: str, /, **context: Any) -> str:
    """Render `name`.html, which extends base.html, with `name`.css and each `name`*.js, in order.

    The Content-Security-Policy admits only those styles and scripts, so `style` attributes have no
    effect. With `live=True` in the context, the page may also fetch from its own server.
    """
    environment = templates(package)

    def concatenate(pattern: str) -> Markup:
        assert environment.loader is not None
        files = fnmatch.filter(environment.list_templates(), pattern)
        return Markup("".join(environment.loader.get_source(environment, f)[0] for f in files))

    style, script = concatenate("base.css") + concatenate(f"{name}.css"), concatenate(f"{name}*.js")
    policy = (
        f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    ) + "; connect-src 'self'" * bool(context.get("live"))
    return environment.get_template(f"{name}.html").render(
        context, style=style, script=script, content_policy=policy
    )


def _csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
