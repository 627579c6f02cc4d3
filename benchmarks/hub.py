"""Pretrained models as `pt2 export` writes them, for the sections on text."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in detail how a steam engine works."
_SCRATCH = tempfile.TemporaryDirectory()
# Name a folder here to make each file once, for several sections. Empty it after any change.
FILES = Path(os.environ.get("PT2KIT_BENCH_FILES", _SCRATCH.name))


def archive(name, *, cache=False):
    """It is exported for this run, so that it is this version's graph that is measured."""
    path = FILES / f"{name.rpartition('/')[2]}{'-cache' * cache}.pt2"
    if path.exists():
        return path
    command = [sys.executable, "-m", "pt2kit", "export", f"hf:{name}", "-o", path]
    subprocess.run([*command, "--cache"] if cache else command, check=True, capture_output=True)
    return path


def use_local_copies():
    """Spares a peer's later processes the hub's round trips, which aren't its own work."""
    os.environ["HF_HUB_OFFLINE"] = "1"
