"""Installs the project into a new environment outside the checkout, and uses it there.

`python -m tests.installed [--git] [PIP OPTION ...]` tries a wheel, or with --git the last commit.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE = ROOT / "tests" / "data" / "archives" / "torch-2.13" / "cnn.pt2"

if __name__ == "__main__":
    options = [word for word in sys.argv[1:] if word != "--git"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder / "venv", with_pip=True)
        scripts = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        pip = [scripts / "python", "-m", "pip", "--quiet"]
        if "--git" in sys.argv:
            source = f"git+{ROOT.as_uri()}"
        else:
            subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
            (source,) = folder.glob("*.whl")
        subprocess.run([*pip, "install", "--no-compile", *options, source], check=True, cwd=ROOT)
        for verb, out in (("capture", "acts.safetensors"), ("view", "page.html")):
            subprocess.run([scripts / "pt2", verb, ARCHIVE, "-o", out], check=True, cwd=folder)
            assert (folder / out).stat().st_size > 1000
    print("The installed package works.")
