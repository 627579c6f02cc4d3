import pytest
import torch

import pt2kit
from tests import zoo
from tests.architectures import padded_text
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


@torch.no_grad()
def test_a_batch_of_one_is_freed_for_stock(real, stock):
    model, sample = zoo.eager(real), zoo.inputs(real, 1, 12)
    program = pt2kit.resize(
        torch.export.export(model, (), sample), {f"{next(iter(sample))}:0": (1, 64)}
    )
    module = stock(program).module()
    for rows in (1, 3, 16):
        inputs = {
            name: torch.randn(rows, *v.shape[1:])
            if v.is_floating_point()
            else torch.randint(9999, (rows, *v.shape[1:]))
            for name, v in sample.items()
        }
        if "attention_mask" in inputs:
            inputs = padded_text(rows, 12, 9999)
        torch.testing.assert_close(
            module(**inputs)["logits"], model(**inputs).logits, atol=2e-3, rtol=1e-4
        )


@pytest.mark.download
def test_a_pinned_language_model_has_no_symbol_left(stock):
    program = pt2kit.resize(zoo.archive("smollm2"), {"input_ids:0": 3, "input_ids:1": 20})
    exported, inputs = stock(program), zoo.inputs("smollm2", 3, 20)
    assert not exported.range_constraints
    assert not [node for node in pt2kit.nodes(program) if "sym_" in node.operator]
    assert_identical(exported.module()(**inputs)["logits"], zoo.eager("smollm2")(**inputs).logits)
