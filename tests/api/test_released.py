"""A program that was written against a release keeps working."""

import hashlib
import sys

from tests.api import surface

# How many lines the first release pinned, and their hash. Later ones only append.
FIRST_RELEASE = (1067, "9a5aabc1d31ff173")


def test_everything_that_was_released_is_still_there(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    today = set(surface.lines())
    assert [
        line for line in surface.RELEASED.read_text("utf-8").splitlines() if line not in today
    ] == []


def test_no_line_of_the_first_release_was_changed():
    count, digest = FIRST_RELEASE
    text = "".join(surface.RELEASED.read_text("utf-8").splitlines(keepends=True)[:count])
    assert hashlib.sha256(text.encode()).hexdigest().startswith(digest)
