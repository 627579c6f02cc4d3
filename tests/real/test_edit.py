import pytest
import torch

import pt2kit
from tests import zoo
from tests.files import on_samples
from tests.models import assert_identical, tree_leaves


@pytest.fixture
def stock(tmp_path):
    def reloaded(program, **options):
        pt2kit.save(program, tmp_path / "m.pt2", plain_outputs=True, **options)
        return torch.export.load(tmp_path / "m.pt2")

    yield reloaded
    for path in tmp_path.iterdir():
        path.unlink()


def test_saved_and_exposed_programs_give_the_captured_values_in_stock(real, stock, tmp_path):
    program, blocks = pt2kit.load(zoo.archive(real)), zoo.MODELS[real].blocks
    trace = pt2kit.capture(program, select=blocks)
    assert_identical(stock(program, strip=True).module()(**zoo.inputs(real)), dict(trace.output))
    assert not any(finding.kind == "leak" for finding in pt2kit.audit(tmp_path / "m.pt2").findings)
    pt2kit.save(pt2kit.load(tmp_path / "m.pt2"), tmp_path / "again.pt2")
    assert (tmp_path / "again.pt2").read_bytes() == (tmp_path / "m.pt2").read_bytes()
    assert_identical(on_samples(stock(pt2kit.expose(program, blocks)))[1], dict(trace.activations))


def test_an_extracted_block_returns_what_capture_saw(real, stock):
    program = pt2kit.load(zoo.archive(real))
    address, expected = list(
        pt2kit.capture(program, select=zoo.MODELS[real].blocks).activations.items()
    )[-2]
    assert_identical(tree_leaves(on_samples(stock(pt2kit.extract(program, address))))[0], expected)
