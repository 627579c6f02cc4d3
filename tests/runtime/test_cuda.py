"""Every verb on a real GPU, beside eager PyTorch on the same GPU."""

import copy

import pytest
import torch
from torch import nn

import pt2kit
from tests import models
from tests.files import ARCHIVES, recorded, saved
from tests.models import Lambda, assert_identical, hooked, randn, tree_leaves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def exported(model, args, **options):
    return pt2kit.load(saved(torch.export.export(model, args, **options)))


def on_cuda(model, args):
    return copy.deepcopy(model).cuda(), tuple(arg.cuda() for arg in args)


@pytest.fixture(params=["convnet", "language_model"])
def small(request):
    return getattr(models, request.param)()


@pytest.fixture(params=["cpu", "cuda"])
def case(request, small):
    """A program that was exported on either device, and the model and inputs on the GPU."""
    model, args = on_cuda(*small)
    return exported(*((model, args) if request.param == "cuda" else small)), model, args


def total(output):
    return tree_leaves(output)[0].square().sum()


@pytest.mark.parametrize("name", ["cnn", "tied", "dynamic", "unbacked", "stateful", "cond"])
def test_a_cpu_archive_runs_on_cuda(name):
    program = pt2kit.load(ARCHIVES / f"torch-2.13/{name}.pt2")
    outputs = tree_leaves(pt2kit.run(program, device="cuda"))
    expected = [tensor.cuda() for tensor in recorded(f"torch-2.13/{name}.pt2")[1]]
    torch.testing.assert_close(outputs, expected, rtol=1e-2, atol=1e-2)


def test_a_cuda_archive_runs_there_by_default_and_on_the_cpu_if_asked(small):
    model, args = on_cuda(*small)
    program = exported(model, args)
    assert_identical(pt2kit.run(program), model(*args))
    assert_identical(pt2kit.run(program, device="cpu"), small[0](*small[1]))


def test_activations_and_gradients_are_those_of_hooks(case):
    program, model, args = case
    with hooked(model, gradients=True) as seen:
        total(model(*args)).backward()
    trace = pt2kit.capture(program, args, grad_of=total, device="cuda")
    assert len(trace.activations) > 8
    for address, tensor in trace.activations.items():
        assert_identical(tensor, seen[address].detach())
        torch.testing.assert_close(trace.gradients[address], seen[address].grad)


def test_any_batch(case):
    program, model, (x,) = case
    rows = torch.cat([x, x.flip(1), x[:1].flip(-1)])
    result = pt2kit.run(program, (rows,), any_batch=True, device="cuda")
    torch.testing.assert_close(result, model(rows), rtol=1e-2, atol=1e-2)


def test_a_module_moves_to_the_gpu_and_back(small):
    model, args = on_cuda(*small)
    module = pt2kit.to_module(exported(*small)).cuda()
    assert_identical(module(*args), model(*args))
    assert_identical(module.cpu()(*small[1]), small[0](*small[1]))


def test_a_live_cuda_program_is_saved_for_stock_torch(small, tmp_path):
    model, args = on_cuda(*small)
    pt2kit.save(pt2kit.load(torch.export.export(model, args)), tmp_path / "m.pt2")
    assert_identical(torch.export.load(tmp_path / "m.pt2").module()(*args), model(*args))


def test_to_exported_and_decompose(case):
    program, model, args = case
    assert_identical(pt2kit.to_exported(program, device="cuda").module()(*args), model(*args))
    result = pt2kit.run(pt2kit.decompose(program), args, device="cuda")
    torch.testing.assert_close(result, model(*args), rtol=1e-2, atol=1e-2)


def test_a_decomposed_cuda_archive_runs_on_the_cpu(small):
    program = pt2kit.decompose(exported(*on_cuda(*small)))
    torch.testing.assert_close(pt2kit.run(program, device="cpu"), small[0](*small[1]))


def test_compare_agrees_and_finds_a_fault(case):
    program, model, args = case
    assert pt2kit.compare(model, program, args, device="cuda", grad_of=total).ok
    path = "blocks.1.conv1" if hasattr(model, "blocks") else "layers.1.attn.proj"
    model.get_submodule(path).weight.data *= 1.2
    assert pt2kit.compare(model, program, args, device="cuda").culprit == path


def test_the_gpus_own_rounding_is_no_fault():
    """Convolutions use TensorFloat-32 there by default, which has ten bits."""
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)).eval()
    args = (randn(8, 64, 32, 32),)
    assert pt2kit.compare(model, exported(model, args), args, device="cuda").ok


def test_check_passes_a_cuda_model(small):
    assert pt2kit.check(*on_cuda(*small)).findings == ()


def test_compare_and_check_leave_the_gpus_generator_alone():
    model, args = on_cuda(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), (randn(8, 4),))
    program = exported(model, args)
    torch.manual_seed(1234)
    before = torch.cuda.get_rng_state()
    assert pt2kit.compare(model, program, args).ok
    pt2kit.check(model, args)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_autocast_follows_the_program_to_the_gpu():
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.linear(x)

    small = Lambda(forward, linear=nn.Linear(8, 8)), (randn(2, 8),)
    model, args = on_cuda(*small)
    assert_identical(pt2kit.run(exported(*small), device="cuda"), model(*args))


def test_lengths_that_must_be_on_the_cpu_stay_there():
    lstm = nn.LSTM(4, 4, batch_first=True)
    small = Lambda(lambda self, x: self.lstm(x)[0], lstm=lstm).eval(), (randn(2, 3, 4),)
    model, args = on_cuda(*small)
    result = pt2kit.run(exported(*small), device="cuda")
    torch.testing.assert_close(result, model(*args), rtol=1e-3, atol=1e-3)


def test_find_nan():
    model = Lambda(lambda self, x: self.linear(x).log(), linear=nn.Linear(4, 4))
    origin = pt2kit.find_nan(exported(model, (randn(8, 4),)), device="cuda")
    assert origin.target == "aten.log.default"


def test_record_pools_with_a_mask(tmp_path):
    small = models.language_model()
    model, _ = on_cuda(*small)
    ids = torch.randint(0, 20, (9, 6))
    mask = (torch.arange(6) <= torch.arange(9)[:, None] % 6).long()
    store = pt2kit.record(
        exported(*small),
        {"input_ids": ids, "attention_mask": mask},
        tmp_path / "store",
        select="layers.2",
        pool="mean",
        grad_of=lambda output, _: output["logits"][:, 0, 0],
        device="cuda",
    )
    hidden = model(ids.cuda())["hidden"].detach().cpu()
    expected = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    torch.testing.assert_close(store["layers.2"][:], expected, rtol=1e-3, atol=1e-3)


def test_the_commands(pt2, convnet_file):
    model, args = models.convnet()
    report = pt2("run", convnet_file, "--device", "cuda", "--json")
    assert report["outputs"][0]["max"] == pytest.approx(model(*args).max().item(), abs=1e-2)
    assert "stem" in pt2("run", convnet_file, "--device", "cuda", "--profile")
    assert "stem" in pt2("shapes", convnet_file, "--device", "cuda")
    files = ["-o", "a.safetensors", "--html", "a.html"]
    pt2("capture", convnet_file, "--device", "cuda", "--grad", "output[:,0]", *files)
    assert "agree" in pt2("compare", convnet_file, "a.safetensors", "--device", "cuda")


@pytest.mark.slow
def test_aoti_on_the_gpu():
    assert pt2kit.compare(exported(*models.convnet()), backend="aoti", device="cuda").ok
