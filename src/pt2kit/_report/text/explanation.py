"""The text of `pt2 explain`."""

from collections.abc import Iterator

from pt2kit._report.results.explanation import Explanation, InputPart, Removal
from pt2kit._report.text.terminal import (
    join,
    number,
    safe,
    screen_width,
    style,
    table,
    width_of,
    wrapped,
)

DOUBT = "Don't rely on this map: it fails the removal test."
_MOST_RANKED = 5
_STRONG = 0.25  # of the largest weight
_NOUNS = {"tokens": "tokens", "image": "windows", "features": "features"}


def lines(result: Explanation) -> list[str]:
    text: list[str] = [style(answer(result), "bold")]
    text += [style(line, "red") for line in wrapped(warning(result)) if line]
    text += [*wrapped(method(result)), ""]
    if result.lens:
        rows = (
            [
                s.address,
                repr(s.label) if s.label else str(s.top),
                f"{s.probability:.1%}",
                f"{s.target_probability:.1%}",
            ]
            for s in result.lens
        )
        return [*text, *table(("after", "top answer", ">its share", ">the target's"), rows)]
    if result.kind == "tokens":
        text += [*_coloured(result.parts), ""]
    ranked = sorted(result.parts, key=lambda part: -abs(part.weight))[:_MOST_RANKED]
    cells = ([visible(part.name), number(part.weight)] for part in ranked)
    return [*text, *table((result.input, ">weight"), cells), "", *wrapped(trust(result))]


def visible(token: str) -> str:
    """A token without the spaces around it, unless it has nothing else."""
    return safe(token.strip(" ") or token.replace(" ", "\N{OPEN BOX}"))


def answer(result: Explanation) -> str:
    if result.probability is None:
        return f"Element {result.target} of {result.output}: {number(result.score)}"
    name = repr(result.label) if result.label else f"Class {result.target}"
    return f"{name}: {result.probability:.1%}, with a score of {number(result.score)}"


def method(result: Explanation) -> str:
    text = f"By {result.method}" + (f" at {result.layer}" if result.layer else "")
    text += "." if result.position is None else f", for the scores at position {result.position}."
    if result.convergence_error is not None:
        error = number(result.convergence_error)
        text += f" Its convergence error is {error}, after {result.n_steps} steps."
    if result.rejected:
        text += f" Tried too, and not to be relied on here: {', '.join(result.rejected)}."
    return text


def warning(result: Explanation) -> str:
    if result.removal and not result.removal.passed:
        return DOUBT
    if result.converged is False:
        return "Don't rely on this map: its integral hasn't converged, so take more steps."
    return ""


def trust(result: Explanation) -> str:
    return removal_text(result.removal, result.kind) if result.removal else ""


def removal_text(removal: Removal, kind: str) -> str:
    return (
        f"Removing the top {removal.count} of {removal.among} {_NOUNS[kind]} "
        f"{_moves(removal.top, 'the score')}, and a random choice {_moves(removal.random, 'it')}."
    )


def _moves(drop: float, score: str) -> str:
    return f"{'raises' if drop < 0 else 'lowers'} {score} by {number(abs(drop))}"


def _coloured(parts: tuple[InputPart, ...]) -> Iterator[str]:
    """Green speaks for the answer, and red against it."""
    largest, line = max(abs(part.weight) for part in parts), join()
    for part in parts:
        colour = "green" if part.weight > 0 else "red"
        word = style(visible(part.name), colour if abs(part.weight) > _STRONG * largest else "dim")
        if line and width_of(line) + width_of(word) >= screen_width():
            yield line
            line = join()
        line = join(line, " " if line else "", word)
    yield line
