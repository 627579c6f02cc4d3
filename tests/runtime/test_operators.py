import copy
import io

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor

import pt2kit
from pt2kit._runtime.executor.torchao_kernels import KERNELS
from tests.files import ARCHIVES, in_new_process, needs_torch, program_of, saved
from tests.models import Lambda, assert_identical, randn


@torch.library.custom_op("pt2kit_tests::accumulate", mutates_args=("total", "others"))
def accumulate(total: torch.Tensor, others: list[torch.Tensor], x: torch.Tensor) -> None:
    for tensor in (total, *others):
        tensor.add_(x)


@torch.library.custom_op("pt2kit_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def mutating(m, x):
    y, z = x * 2, x * 3
    accumulate(y[1], [z[0], z[2, :]], x[0])
    return y, double(z)


def data_dependent(m, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return x.new_ones(count * 2), x[x > 0], x.sum().item() * 0.5


def sizes(m, x):
    n = x.shape[0]
    return x.new_zeros(n // 2 + n % 2, torch.sym_max(n, 4)) + torch.sym_float(n) ** 0.5 / n, n * 2


PROGRAMS = {
    "map": lambda m, x: map_rows(lambda row, y: (row + y, row.sum()), x, x[0].clone()),
    "scan": lambda m, x: scan(lambda total, row: (total + row, total * row), x[0] * 1, x),
    "while": lambda m, x: torch.while_loop(
        lambda i, v: i < 3, lambda i, v: (i + 1, v * x), (torch.tensor(0), x.clone())
    ),
    "nested cond": lambda m, x: torch.cond(
        x.sum() > 0,
        lambda t: torch.cond(t.max() > 9, torch.sin, torch.cos, (t,)),
        lambda t: t * 2,
        (x,),
    ),
    "effects": lambda m, x: torch.linalg.inv(x[:3]),
    "mutation": mutating,
    "vmap": lambda m, x: torch.vmap(torch.dot)(x, x),
    "data-dependent": data_dependent,
    "sizes": sizes,
    "arguments": lambda m, x: (
        (x * (1 + 2j)).real.clamp(-float("inf"), float("inf")),
        x[:, torch.tensor([0, 2])].to(torch.float64, memory_format=torch.contiguous_format),
        torch.div(x, 2, rounding_mode="floor").nan_to_num(float("nan")),
        nn.functional.interpolate(x[None], scale_factor=2.0),
    ),
}


def skip_if_torch_cannot(name, decompose):
    if name in ("map", "vmap") or (decompose and name in ("effects", "mutation", "sizes")):
        needs_torch("2.10", "export this with dynamic sizes")


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_program_matches_eager(name, decompose):
    skip_if_torch_cannot(name, decompose)
    model = Lambda(PROGRAMS[name])
    dynamic_shapes = (({0: Dim.AUTO},),)
    program = program_of(model, (randn(6, 3),), decompose=decompose, dynamic_shapes=dynamic_shapes)
    for x in (randn(8, 3, seed=2), -randn(8, 3, seed=2)):
        torch.testing.assert_close(pt2kit.run(program, (x,)), model(x))


@pytest.mark.slow
def test_every_missing_operator_is_listed(tmp_path):
    torch.export.save(torch.export.export(Lambda(mutating), (randn(3, 3),)), tmp_path / "m.pt2")
    code = """
import sys, pt2kit
try: pt2kit.run(pt2kit.load(sys.argv[1]))
except pt2kit.Error as error: print(error)
"""
    message = in_new_process(code, tmp_path / "m.pt2")
    assert all(part in message for part in ("tests.accumulate", "tests.double", "--import"))


def quantized(kind):
    from torchao import quantization as ao

    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "8da4w": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    }
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))
    ao.quantize_(model, configs[kind])
    return model


@pytest.mark.slow
def test_quantised_programs_run_with_nothing_imported(tmp_path):
    expected, x = [], randn(3, 64)
    for kind in ("int8", "8da4w"):
        model = quantized(kind)
        torch.export.save(torch.export.export(model, (x,)), tmp_path / f"{kind}.pt2")
        assert pt2kit.audit(tmp_path / f"{kind}.pt2").ok
        expected.append(model(x).tolist())
    code = """
import sys, pt2kit
outputs = [pt2kit.run(pt2kit.load(path)).tolist() for path in sys.argv[1:]]
print(outputs[:2], "torchao" in sys.modules)
"""
    paths = tmp_path / "int8.pt2", tmp_path / "8da4w.pt2", ARCHIVES / "special/convnet_int8.pt2"
    assert in_new_process(code, *paths) == f"{expected} False"


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("block", [[1, 8], [1, 4], [6, 8], [2, 4]])
@pytest.mark.parametrize("mapping", ["ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"])
def test_our_affine_operators_equal_torchaos(mapping, block, keepdim):
    import torchao

    if keepdim and tuple(map(int, torchao.__version__.split(".")[:2])) < (0, 16):
        pytest.skip("older releases keep an axis for every block")

    def both(name, *args):
        expected = getattr(torch.ops.torchao, name)(*args)
        assert_identical(KERNELS[f"torchao.{name}.default"].call(*args), expected)
        return expected

    x = randn(6, 8)
    choice = (x, mapping, block, torch.int8, -8, 7, None, None, torch.int32, keepdim)
    scale, zero = both("choose_qparams_affine", *choice)
    levels = both("quantize_affine", x, block, scale, zero, torch.int8, -8, 7)
    both("dequantize_affine", levels, block, scale, zero, torch.int8, -8, 7)


def test_another_subclass_is_inspected_freely_but_runs_only_with_trust():
    model = Lambda(
        lambda m, x: (x * m.pair).a, pair=nn.Parameter(TwoTensor(randn(2), randn(2, seed=2)))
    )
    data = saved(torch.export.export(copy.deepcopy(model), (randn(2),)))
    program = pt2kit.load(data)
    assert program.weights["pair"].spec.shape == (2,)
    with pytest.raises(pt2kit.Error, match="TwoTensor.*\n.*trust=True"):
        pt2kit.run(program)
    assert_identical(pt2kit.run(program, trust=True), model(randn(2)))
    assert_identical(pt2kit.run(pt2kit.load(io.BytesIO(data), trust=True)), model(randn(2)))


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), torch._subclasses.FakeTensorMode])
def test_weights_without_data_are_said_to_be_missing(mode):
    with mode():
        exported = torch.export.export(nn.Linear(3, 2), (torch.zeros(3),))
    for program in (pt2kit.load(saved(exported)), pt2kit.load(exported)):
        assert program.weights["weight"].spec.shape == (2, 3)
        assert program.weights["weight"].storage != program.weights["bias"].storage
        with pytest.raises(pt2kit.Error, match="missing from the file: 'weight', 'bias'"):
            pt2kit.run(program, (torch.zeros(3),))
