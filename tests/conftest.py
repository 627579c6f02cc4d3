import gc
import json
import os
import sys

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

from pt2kit import _cli
from pt2kit._torch.serde import remembered_type_hints
from tests import models, zoo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# With torch and transformers imported, a full collection takes longer than most tests.
gc.set_threshold(50_000, 20, 20)


def pytest_generate_tests(metafunc):
    """A test that takes `real` runs on each pretrained model, or on those in PT2KIT_MODELS."""
    if "real" in metafunc.fixturenames:
        names = os.environ.get("PT2KIT_MODELS", "").split() or list(zoo.MODELS)
        cases = [pytest.param(name, marks=pytest.mark.download) for name in names]
        metafunc.parametrize("real", cases, scope="module")


@pytest.fixture(autouse=True, scope="session")
def _quick_loads():
    """Stock torch then gives the same programs, sooner."""
    with remembered_type_hints():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def pt2(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(*args, status=0):
        result = CliRunner().invoke(_cli.pt2, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in args and status != 2:
            return json.loads(result.stdout)
        return result.stderr if status == 2 else result.stdout

    yield invoke
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def convnet_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "convnet.pt2"
    torch.export.save(torch.export.export(*models.convnet()), path)
    return path


@pytest.fixture(scope="session")
def language_file(tmp_path_factory):
    """The small language model, with dynamic batch and length."""
    path = tmp_path_factory.mktemp("archives") / "language.pt2"
    sizes = models.LANGUAGE_MODEL_SIZES
    torch.export.save(torch.export.export(*models.language_model(), dynamic_shapes=sizes), path)
    return path
