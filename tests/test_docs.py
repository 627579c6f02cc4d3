"""The docs' `python` and `sh` blocks run. A `console` block needs something that isn't here."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import reference
from tests.files import in_new_process
from tests.judge.test_compare import faulty

ROOT = Path(__file__).resolve().parent.parent
PAGES = [
    "capture",
    "selectors",
    "inspect",
    "explain",
    "generate",
    "edit",
    "reshape",
    "compare",
    "lower",
    "security",
]


@pytest.mark.parametrize("name", PAGES)
def test_the_examples_run(name, pt2, language_file):
    shutil.copy(language_file, "model.pt2")
    torch.export.save(torch.export.export(*faulty("layers.1.mlp.0")), "broken.pt2")
    Path("ids.json").write_text("[[1, 2, 3]]")
    blocks = re.findall(
        r"```(python|sh)\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text("utf-8"), re.DOTALL
    )
    namespace = {}
    for language, text in blocks:
        if language == "python":
            exec(text, namespace)
        for line in text.splitlines() if language == "sh" else ():
            pt2(*shlex.split(line, comments=True)[1:], status=int("# exits 1" in line))
    assert blocks


def test_the_public_names_signatures_and_flags_are_those_of_the_reference():
    assert reference.page() == reference.PAGE.read_text("utf-8")


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, pt2kit; print({'torch', 'numpy', 'rich', 'click'} & set(sys.modules))"
    assert in_new_process(code) == "set()"


def test_shell_completion(monkeypatch):
    for name, value in {
        "_PT2_COMPLETE": "bash_complete",
        "COMP_WORDS": "pt2 capture --thr",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run(
        [sys.executable, "-m", "pt2kit"], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "plain,--through-no-grad"
