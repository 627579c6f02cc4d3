"""What a language model wrote."""

from typing import Literal

from pt2kit._results.report import Report


class Generation(Report, frozen=True):
    """`tokens` are the new ones, with the stop token. `text` is None without a tokenizer.

    `ended_by` is `full` if the cache, or the model's positions, had no room for another token.
    """

    text: str | None
    tokens: tuple[int, ...]
    prompt_tokens: tuple[int, ...]
    ended_by: Literal["stop token", "max_new_tokens", "full"]
