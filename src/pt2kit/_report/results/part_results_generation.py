"""What a language model wrote."""

from typing import Any, ClassVar, Literal

from pt2kit._report.results.report import Report


class Generation(Report, frozen=True):
    """`ids` are the new tokens, with the stop token. `text` is None without a tokenizer.

    `ended_by` is `full` if the cache, or the model's positions, had no room for another token.
    `traces` has what was selected, for each new token.
    """

    unprinted: ClassVar[tuple[str, ...]] = ("traces",)

    text: str | None
    ids: tuple[int, ...]
    prompt_ids: tuple[int, ...]
    ended_by: Literal["stop token", "max_new_tokens", "full"]
    traces: tuple[Any, ...] = ()
