"""Reading a page's data, starting Chromium, and programs of any size."""

import base64
import json
import re
import shutil
import zlib
from contextlib import contextmanager

import torch

from tests.files import saved, with_graph
from tests.models import Lambda

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LAPTOP = {"width": 1366, "height": 768}
OFFLINE_FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync""".split()


def data_of(view):
    packed = re.search(r'<script id="data" type="text/plain">(.*?)</script>', view.html)[1]
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def walk(item):
    yield item
    for child in item.get("children", ()):
        yield from walk(child)


def items_of(view):
    return {item["key"]: item for item in walk(data_of(view)["root"])}


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        yield browser
        browser.close()


def box(page, key):
    return page.locator(f'.box[data-key="{key}"] > .body').last


def toggle(page, key):
    page.locator(f'.box[data-key="{key}"] > .toggle').click()


def address(page):
    return page.locator(".panel .address")


def search(page, query):
    """Goes to the first match, and returns how many there are."""
    page.keyboard.press("/")
    page.keyboard.insert_text(query)
    total = page.locator(".matches .total").text_content()
    page.keyboard.press("Enter")
    return int(total.split()[0].replace(",", ""))


def long_archive(length, *, nested):
    """`%v0` to `%v{length-1}`, each the sum of the two before it, and then the output.

    Nested, they lie ten to a module, as in `stage.4.block.99.unit.0`.
    """

    def lengthen(graph):
        (node,) = graph["nodes"]
        first = graph["inputs"][0]["as_tensor"]["name"]
        names = [first, first, *(f"v{i}" for i in range(length)), "add"]
        graph["tensor_values"] |= dict.fromkeys(names, graph["tensor_values"]["add"])
        graph["nodes"] = [
            node
            | {
                "name": name,
                "inputs": [
                    argument | {"arg": {"as_tensor": {"name": read}}}
                    for argument, read in zip(node["inputs"], names[i : i + 2], strict=True)
                ],
                "outputs": [{"as_tensor": {"name": name}}],
                "metadata": {"nn_module_stack": _stack(i)} if nested else {},
            }
            for i, name in enumerate(names[2:])
        ]

    exported = torch.export.export(Lambda(lambda m, x: x + x), (torch.zeros(4, 8),))
    return with_graph(saved(exported), lengthen)


def _stack(index):
    path, frames = "", []
    for name, number in (
        ("stage", index // 10_000),
        ("block", index // 100 % 100),
        ("unit", index // 10 % 10),
    ):
        path = f"{path}.{name}.{number}".lstrip(".")
        frames.append(f"{path},{path},{name.title()}")
    return ";".join(frames)
