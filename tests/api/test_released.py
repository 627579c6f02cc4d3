"""A program that was written against a release keeps working."""

import hashlib
import sys
from pathlib import Path

from tests.api import surface

# How many lines the first release pinned, and their hash. Later ones only append.
FIRST_RELEASE = (1067, "9a5aabc1d31ff173")
# What was broken on purpose, with the words by which the changelog gives its upgrade step.
BROKEN = {"pt2kit.reduce takes on_progress=None": "`reduce(..., on_progress=f)`"}


def test_everything_that_was_released_is_still_there(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    today = set(surface.lines())
    released = surface.RELEASED.read_text("utf-8").splitlines()
    assert [line for line in released if line not in today] == list(BROKEN)


def test_the_changelog_has_an_upgrade_step_for_each_break():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
    assert [words for words in BROKEN.values() if words not in changelog] == []


def test_no_line_of_the_first_release_was_changed():
    count, digest = FIRST_RELEASE
    text = "".join(surface.RELEASED.read_text("utf-8").splitlines(keepends=True)[:count])
    assert hashlib.sha256(text.encode()).hexdigest().startswith(digest)
