"""A page's data, script and style as one HTML file."""

import base64
import hashlib
import html
import json
import os
import zlib
from importlib import resources

import msgspec

from pt2kit._archive.atomic import is_same_file, replacing
from pt2kit._errors import InputError
from pt2kit._report.page.data import Page

_NOTEBOOK_HEIGHT = 680


class View:
    """One HTML page that needs no network. It shows inline in a notebook; `html` is its text."""

    def __init__(self, page: Page, archive: str = "") -> None:
        """`archive` is the path of the file that the page shows."""
        self.html = _document(page)
        self._archive = archive and os.path.abspath(archive)
        self._title = _valid(page.title)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"can't save a page to {path!r}", "Give a path, such as 'model.html'.")
        if is_same_file(path, self._archive):
            raise InputError(
                f"{os.fspath(path)!r} is the archive that the page shows", "Choose another path."
            )
        with replacing(path) as partial:
            partial.write_bytes(self.html.encode())

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="{html.escape(self._title)}" sandbox="allow-scripts" '
            f'allow="clipboard-write" style="width:100%;height:{_NOTEBOOK_HEIGHT}px;'
            f'border:1px solid #8884;border-radius:6px" srcdoc="{html.escape(self.html)}"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<View of {self._title}, {len(self.html) / 1000:,.0f} kB>"


def _document(page: Page) -> str:
    script, style, licence = map(_asset, ("viewer.js", "viewer.css", "LICENSE-dagre.txt"))
    # As base64, nothing from the user's file can be read as markup.
    data = base64.b64encode(zlib.compress(_as_json(page))).decode()
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(_valid(page.title))}</title>
<style>{style}</style>
<body>
<noscript>This page draws the program with JavaScript, which is turned off.</noscript>
<script id="data" type="text/plain">{data}</script>
<script>{script}</script>
<!--
{licence}-->
</html>
"""


def _as_json(page: Page) -> bytes:
    try:
        return msgspec.json.encode(page)
    except UnicodeEncodeError:  # A file's name need not be UTF-8, and this encoder can escape it.
        return json.dumps(msgspec.to_builtins(page)).encode()


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _asset(name: str) -> str:
    return resources.files("pt2kit._report.page").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
