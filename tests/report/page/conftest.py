import os

import pytest

import pt2kit
from tests.report.page import pages


@pytest.fixture(scope="session")
def language(language_file):
    return pt2kit.load(language_file)


@pytest.fixture(scope="session")
def convnet(convnet_file):
    return pt2kit.load(convnet_file)


@pytest.fixture(scope="module")
def browser():
    if pages.CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with pages.chromium() as running:
        yield running


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a view or a file. The test fails if the page logs anything or makes a request."""
    contexts, problems = [], []

    def open_page(view, link="", *, drawn=".box", **options):
        path = view if isinstance(view, os.PathLike) else tmp_path / f"{len(contexts)}.html"
        if path is not view:
            view.save(path)
        contexts.append(context := browser.new_context(viewport=pages.LAPTOP, **options))
        context.set_default_timeout(15_000)
        page, url = context.new_page(), path.absolute().as_uri()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url == url or problems.append(request.url))
        page.goto(url + link)
        page.wait_for_selector(drawn)
        return page

    open_page.problems = problems
    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
