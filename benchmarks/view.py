"""How large a page is, and how soon Chromium draws it and answers.

python -m benchmarks.view [MODEL ... | flat | nested]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import pt2kit
from tests import zoo
from tests.report.page import pages

NODES = 50_000
LOADS = 3
CASES = ("resnet50", "gpt2", "whisper", "smollm2", "flat", "nested")

# Each time runs to the end of the frame that shows the change, on the page's own clock.
PRELUDE = """
window.painted = () => new Promise((done) =>
  requestAnimationFrame(() => setTimeout(() => done(performance.now()))));
window.timed = async (act) => {
  const start = await painted();
  act();
  return (await painted()) - start;
};
window.drawn = new Promise((done) => new MutationObserver((_, observer) => {
  if (document.querySelector(".box")) { observer.disconnect(); done(painted()); }
}).observe(document, { childList: true, subtree: true }));
"""
# Opens the middle one of the closed boxes in the last one opened, until only operators are left.
DESCEND = """async () => {
  const times = [];
  for (let inside = document; ; inside = document.querySelector(".box.selected")) {
    const folds = inside.querySelectorAll(".closed.fold > .toggle");
    const toggles = folds.length ? folds : inside.querySelectorAll(".closed > .toggle");
    if (!toggles.length) return times;
    const toggle = toggles[toggles.length >> 1];
    times.push(await timed(() => toggle.dispatchEvent(new MouseEvent("click"))));
  }
}"""
# Searches for the text, and goes to the first match.
SEARCH = """(query) => timed(() => {
  const input = document.querySelector(".search input");
  input.value = query;
  input.dispatchEvent(new Event("input"));
  input.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
})"""


def row(browser, name, folder):
    """Each time is the median over fresh pages."""
    is_real = name in zoo.MODELS
    source = zoo.archive(name) if is_real else pages.long_archive(NODES, nested=name == "nested")
    path = Path(folder, "page.html")
    start = time.perf_counter()
    pt2kit.view(program := pt2kit.load(source)).save(path)
    written = 1000 * (time.perf_counter() - start)
    steps = program.flow.steps
    query = f"%{steps[len(steps) * 4 // 5].name}"
    loads = []
    for _ in range(LOADS):
        page = browser.new_page(viewport=pages.LAPTOP)
        page.add_init_script(PRELUDE)
        page.goto(path.as_uri())
        drawn = page.evaluate("drawn")
        loads.append((drawn, max(page.evaluate(DESCEND)), page.evaluate(SEARCH, query)))
        assert page.locator(".box.selected").get_attribute("data-key") == query
        page.close()
    times = (written, *map(statistics.median, zip(*loads, strict=True)))
    size = f"{path.stat().st_size / 1000:,.0f} kB"
    return f"| {name} | {len(steps):,} | {size} | {' | '.join(f'{t:,.0f} ms' for t in times)} |"


def table(names=CASES) -> str:
    lines = [
        "| Program | Nodes | Page | Written in | Drawn in | Slowest opening | Search and go |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    with pages.chromium() as browser, tempfile.TemporaryDirectory() as folder:
        return "\n".join(lines + [row(browser, name, folder) for name in names])


if __name__ == "__main__":
    print(table(sys.argv[1:] or CASES))
