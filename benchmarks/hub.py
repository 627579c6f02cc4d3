"""Pretrained models as `pt2 export` writes them, for the sections on text."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in detail how a steam engine works."
_FOLDER = tempfile.TemporaryDirectory()


def archive(name, *, cache=False):
    """It is exported anew, so that it is this version's graph that is measured."""
    path = Path(_FOLDER.name) / f"{name.rpartition('/')[2]}.pt2"
    command = [sys.executable, "-m", "pt2kit", "export", f"hf:{name}", "-o", path]
    subprocess.run([*command, "--cache"] if cache else command, check=True, capture_output=True)
    return path


def use_local_copies():
    """Spares a peer's later processes the hub's round trips, which aren't its own work."""
    os.environ["HF_HUB_OFFLINE"] = "1"
