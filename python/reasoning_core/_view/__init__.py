"""Builds the HTML page that draws a tree, live on the server, in a file or in a notebook.

Text from a model or a user travels as JSON, and enters the page only through `textContent`. As a
second defence, the page's Content Security Policy lets no script run but its own.
"""

import base64
import contextlib
import hashlib
import html
import json
import os
import secrets
import string
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from .._errors import StorageError


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _csp_hash(source: str) -> str:
    """Returns the hash by which a Content Security Policy allows this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _page(data: object, live: bool) -> str:
    style = _asset("view.css")
    script = _asset("view.js") + (_asset("live.js") if live else "show(pageData);\n")
    policy = f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}"
    return string.Template(_asset("page.html")).substitute(
        policy=f"{policy}; img-src data:; base-uri 'none'"
        + ("; connect-src 'self'" if live else ""),
        style=style,
        form=_asset("form.html") if live else "",
        data=json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
        script=script,
    )


def live_page(settings: Mapping[str, object]) -> str:
    return _page(settings, live=True)


def frame(tree: Mapping[str, object]) -> str:
    """Returns the page in an iframe, which isolates it from a notebook's styles and scripts."""
    page = html.escape(_page(tree, live=False))
    style = "width:100%;height:560px;border:0"
    return f'<iframe sandbox="allow-scripts" srcdoc="{page}" style="{style}"></iframe>'


def save(path: bytes, tree: Mapping[str, object]) -> None:
    """Writes the page to a file atomically, so that a failure leaves any earlier file intact."""
    file = Path(os.path.realpath(os.fsdecode(path)))
    partial = file.parent / f".{secrets.token_hex(8)}.partial"
    if os.path.lexists(file) and not file.is_file():
        raise StorageError(f"cannot write {file}: it is not a regular file")
    try:
        partial.write_text(_page(tree, live=False), encoding="utf-8")
        partial.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise StorageError(f"cannot write {file}: {error.strerror}") from None
