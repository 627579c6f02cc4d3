"""An explanation as one HTML page, with no script."""

import base64
from collections.abc import Sequence
from html import escape

from pt2kit._render import explanation as text
from pt2kit._render.terminal import number, safe
from pt2kit._results.explanation import Explanation

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
_FOR, _AGAINST = "255 72 0", "0 120 255"
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 58rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; }
p, figcaption { opacity: .8; margin: .5rem 0; overflow-wrap: anywhere; }
.pictures { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; margin: 1rem 0; }
figure { margin: 0; }
img { width: 100%; border-radius: 6px; display: block; }
.parts { display: flex; flex-wrap: wrap; gap: .4rem .25rem; margin: 1.25rem 0; }
.part { padding: .2rem .5rem; border-radius: 6px; text-align: center; font-size: 1.2rem; }
.part small { display: block; font-size: .7rem; white-space: nowrap; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem 1.25rem .2rem 0; text-align: left; white-space: nowrap; }
"""


def explanation_page(result: Explanation, pictures: Sequence[bytes]) -> str:
    """`pictures` are an image and the same under its map, as PNG files."""
    if result.lens:
        body = _lens(result)
    elif pictures:
        body = _pictures(pictures)
    else:
        body = _parts(result)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(text.answer(result))}</title>
<style>{_STYLE}</style>
<h1>{escape(text.answer(result))}</h1>
<p>{escape(text.method(result))}</p>
{body}
<p>{escape(text.trust(result))}</p>
</html>
"""


def _pictures(pictures: Sequence[bytes]) -> str:
    captions = (
        "The input, as the model saw it",
        "Orange speaks for the answer, and blue against. The strongest 1% are clipped.",
    )
    figures = (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{data.decode()}">'
        f"<figcaption>{caption}</figcaption></figure>"
        for data, caption in zip(map(base64.b64encode, pictures), captions, strict=True)
    )
    return f'<div class="pictures">{"".join(figures)}</div>'


def _parts(result: Explanation) -> str:
    largest = max(abs(part.weight) for part in result.parts) or 1
    spans = (
        f'<span class="part" style="background: rgb({_FOR if part.weight > 0 else _AGAINST}'
        f' / {0.65 * abs(part.weight) / largest:.2f})">{escape(safe(part.name))}'
        f"<small>{number(part.weight)}</small></span>"
        for part in result.parts
    )
    legend = "<p>Orange speaks for the answer, and blue against it.</p>"
    return f'<div class="parts">{"".join(spans)}</div>{legend}'


def _lens(result: Explanation) -> str:
    rows = (
        f"<tr><td>{escape(step.address)}<td>{escape(safe(step.label or step.top))}"
        f"<td>{step.probability:.1%}<td>{step.target_probability:.1%}"
        for step in result.lens
    )
    return f"<table><tr><th>After<th>Top answer<th>Its share<th>The target's{''.join(rows)}</table>"
