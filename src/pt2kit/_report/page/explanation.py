"""An explanation as one HTML page, with no script."""

import base64
from collections.abc import Sequence
from html import escape

from pt2kit._report.results.explanation import Explanation
from pt2kit._report.text import explanation as text
from pt2kit._report.text.terminal import number

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
FOR, AGAINST = (255, 72, 0), (0, 120, 255)
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 58rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; }
p, figcaption { opacity: .8; margin: .5rem 0; overflow-wrap: anywhere; }
[role=alert] { opacity: 1; padding: .6rem .9rem; border-radius: 6px; background: #b3261e;
  color: #fff; font-weight: 600; }
.pictures { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; margin: 1rem 0; }
figure { margin: 0; }
img { width: 100%; border-radius: 6px; display: block; }
.parts { display: flex; flex-wrap: wrap; gap: .4rem .25rem; margin: 1.25rem 0; }
.part { padding: .2rem .5rem; border-radius: 6px; text-align: center; font-size: 1.2rem;
  overflow-wrap: anywhere; }
.part small { display: block; font-size: .7rem; white-space: nowrap; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: left; white-space: nowrap; }
"""


def explanation_page(result: Explanation, pictures: Sequence[bytes]) -> str:
    """`pictures` are an image and the same under its map, as PNG files."""
    if result.lens:
        body = _lens(result)
    elif pictures:
        body = _pictures(result, pictures)
    else:
        body = _parts(result)
    warning = text.warning(result)
    alert = f'<p role="alert">{escape(warning)}</p>' if warning else ""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(text.answer(result))}</title>
<style>{_STYLE}</style>
<h1>{escape(text.answer(result))}</h1>
{alert}
<p>{escape(text.method(result))}</p>
{body}
<p>{escape(text.trust(result))}</p>
</html>
"""


def _legend(result: Explanation) -> str:
    """Not every method has a sign, or a word to say about the answer."""
    if result.method == "gradient":
        return "Orange shows where a small change would move the score most, either way."
    if result.method == "attention":
        return "Orange shows what the model attends to, whatever it answers."
    if result.method == "grad-cam":
        return "Orange speaks for the answer."
    return "Orange speaks for the answer, and blue against it."


def _pictures(result: Explanation, pictures: Sequence[bytes]) -> str:
    unknown = ", in grey, since it isn't known how its colours were normalised"
    captions = (
        f"The input{unknown if result.colours is None else ', as the model saw it'}",
        f"{_legend(result)} The strongest 1% are clipped.",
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
        f'<span class="part" style="background: {_tint(part.weight / largest)}">'
        f"<bdi>{escape(text.visible(part.name))}</bdi><small>{number(part.weight)}</small></span>"
        for part in result.parts
    )
    return f'<div class="parts">{"".join(spans)}</div><p>{_legend(result)}</p>'


def _tint(strength: float) -> str:
    """From -1, against the answer, to 1."""
    red, green, blue = FOR if strength > 0 else AGAINST
    return f"rgb({red} {green} {blue} / {0.65 * abs(strength):.2f})"


def _lens(result: Explanation) -> str:
    rows = (
        f"<tr><td>{escape(step.address)}<td>{escape(text.visible(step.label) or str(step.top))}"
        f"<td>{step.probability:.1%}"
        f'<td style="background: {_tint(step.target_probability)}">{step.target_probability:.1%}'
        for step in result.lens
    )
    heads = "<tr><th>After<th>Top answer<th>Its share<th>The target's"
    return f'<div class="wide"><table>{heads}{"".join(rows)}</table></div>'
