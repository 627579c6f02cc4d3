import importlib.util
import io
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import pt2kit
from pt2kit.errors import ArchiveError, InputError, NotFoundError, RunError
from tests import models
from tests.files import in_new_process, in_stock, program_of
from tests.interpret.record.cases import contents, images
from tests.models import Lambda, assert_identical, randn

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
OUTPUT_OF = {
    "run": pt2kit.run,
    "capture": lambda source: pt2kit.capture(source).output,
    "to_module": lambda source: pt2kit.to_module(source)(*models.convnet()[1]),
    "to_module of several": lambda s: pt2kit.to_module({"a": s})["a"](*models.convnet()[1]),
    "to_exported": lambda source: pt2kit.run(pt2kit.to_exported(source)),
    "expose": lambda source: pt2kit.run(pt2kit.expose(source, "blocks.*"))[0],
    "rename": lambda source: pt2kit.run(pt2kit.rename(source, {"x": "image"})),
    "extract": lambda source: pt2kit.run(pt2kit.extract(source, end="output:*")),
    "with_weights": lambda source: pt2kit.run(pt2kit.with_weights(source, {})),
}


@pytest.mark.parametrize("name", OUTPUT_OF)
def test_a_function_takes_what_load_does(name, convnet_file):
    model, args = models.convnet()
    data = convnet_file.read_bytes()
    for source in (convnet_file, data, io.BytesIO(data), torch.export.export(model, args)):
        assert_identical(OUTPUT_OF[name](source), model(*args))
    with pytest.raises(InputError, match="can't load a ConvNet"):
        OUTPUT_OF[name](model)


def test_nodes_are_those_of_stock_torch(language_file):
    exported = torch.export.load(language_file)
    stock = [node for node in exported.graph.nodes if str(node.target) == "aten.linear.default"]
    nodes = pt2kit.nodes(language_file, "op:linear")
    assert [node.name for node in nodes] == [node.name for node in stock]
    for own, theirs in zip(nodes, stock, strict=True):
        assert own.operator == "aten.linear.default"
        assert own.module == list(theirs.meta["nn_module_stack"].values())[-1][0]
        assert own.arguments["input"].name == theirs.args[0].name
        assert own.arguments["weight"] in own.inputs
        assert own.outputs[0].spec.shape[-1] == theirs.meta["val"].shape[-1]
    assert nodes[0].arguments["weight"].weight == f"{nodes[0].module}.weight"
    assert "self.head(hidden)" in nodes[-1].source
    assert nodes[-1].file == models.__file__


def test_nodes_by_module_value_and_reader():
    def forward(self, x):
        torch._assert_async(x.sum() < 100, "too large")
        y = self.act(self.act(self.layer(x)).to(torch.float64))
        return torch.cond(y.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (y,))

    model = Lambda(forward, layer=nn.Linear(2, 2), act=nn.ReLU())
    program = program_of(model, (x := randn(3, 2),))

    def operators(select, **options):
        return [node.operator.split(".")[1] for node in pt2kit.nodes(program, select, **options)]

    assert [(n.module, n.call) for n in pt2kit.nodes(program, "act")] == [
        ("act", "act"),
        ("act", "act@1"),
    ]
    assert operators(["act", "layer"], skip="act@1") == ["linear", "relu"]
    assert operators("weight:layer.bias") == operators("%linear") == ["linear"]
    assert operators("op:_assert_async") == ["_assert_async"]
    assert operators(None)[-3:] == ["sin", "cos", "cond"]
    assert pt2kit.nodes(program, "op:to")[0].arguments["dtype"] == "float64"
    address = pt2kit.nodes(program, "layer")[0].outputs[0].address
    assert_identical(pt2kit.capture(program, select=address).activations[address], model.layer(x))
    with pytest.raises(NotFoundError):
        pt2kit.nodes(program, "op:gelu")


@pytest.mark.parametrize(
    "values",
    [
        randn(3, 4),
        randn(5, 6)[1:, ::2].t(),
        randn(3).expand(2, 3),
        randn(3, 4).bfloat16(),
        torch.tensor(1.5).bfloat16(),
        randn(3) > 0,
        torch.arange(4),
        torch.empty(0, 3),
        torch.complex(randn(3), randn(3, seed=2)).conj(),
    ],
    ids=lambda values: f"{values.dtype}{list(values.shape)}{values.stride()}",
)
def test_a_weight_gives_a_copy_of_its_values(values, tmp_path):
    model = Lambda(lambda self, x: (x + 1, self.w.clone()))
    model.register_buffer("w", values)
    exported = torch.export.export(model, (randn(1),))
    pt2kit.save(exported, tmp_path / "m.pt2")
    expected = values.resolve_conj().clone()
    as_numpy = (expected.float() if values.dtype is torch.bfloat16 else expected).numpy()
    for program in (pt2kit.load(exported), pt2kit.load(tmp_path / "m.pt2")):
        weight = program.weights["w"]
        weight.tensor().zero_()
        weight.numpy().fill(0)
        assert_identical(weight.tensor(), expected)
        np.testing.assert_array_equal(weight.numpy(), as_numpy, strict=True)


def test_nodes_and_numpy_need_no_torch(language_file):
    code = """
import sys, pt2kit
program = pt2kit.load(sys.argv[1])
name = pt2kit.nodes(program, "head")[0].arguments["weight"].weight
print(program.weights[name].numpy().shape, "torch" in sys.modules)
"""
    assert in_new_process(code, language_file) == "(20, 8) False"


def test_a_weight_without_data_has_no_values(convnet_file, tmp_path):
    pt2kit.save(convnet_file, tmp_path / "bare.pt2", weights=False)
    weight = next(iter(pt2kit.load(tmp_path / "bare.pt2").weights.values()))
    for read in (weight.tensor, weight.numpy):
        with pytest.raises(RunError, match="data is missing"):
            read()


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, lambda t: t.t().clone().t()])
def test_with_weights_changes_a_tie_and_keeps_a_copy(language_file, form):
    (model, args), program = models.language_model(), pt2kit.load(language_file)
    before, new = model(*args), form(randn(20, 8, seed=5))
    changed = pt2kit.with_weights(program, {"head.weight": new})
    model.head.weight.data.copy_(torch.as_tensor(new))
    new[...] = 0
    assert_identical(pt2kit.run(changed), model(*args))
    assert_identical(in_stock(changed).module()(*args), model(*args))
    assert_identical(pt2kit.run(program), before)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"head.wieght": randn(20, 8)}, "Did you mean 'head.weight'"),
        ({"head.weight": randn(8, 20)}, "another shape or dtype"),
        ({"head.weight": randn(20, 8).half()}, "another shape or dtype"),
        ({"head.weight": randn(20, 8), "embed.weight": randn(20, 8, seed=2)}, "unlike values"),
        ({"head.weight": torch.empty(20, 8, device="meta")}, "has values"),
        ({"head.weight": [1.0]}, "must be a tensor"),
        (nn.Linear(1, 1), "can't take weights from a Linear"),
    ],
)
def test_weights_that_dont_fit_are_refused(language_file, weights, message):
    with pytest.raises(InputError, match=message):
        pt2kit.with_weights(language_file, weights)


def test_weights_go_to_and_from_a_checkpoint(convnet_file, tmp_path):
    (model, args), path = models.convnet(), tmp_path / "w.safetensors"
    pt2kit.save_weights(convnet_file, path)
    assert_identical(load_file(path), dict(model.state_dict()))
    model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
    save_file(model.state_dict(), path := tmp_path / "tuned.safetensors")
    tuned = pt2kit.with_weights(convnet_file, path)
    assert_identical(pt2kit.run(tuned), model(*args))
    with path.open("r+b") as file:
        file.seek(-4, io.SEEK_END)
        file.write(b"over")
    with pytest.raises(ArchiveError, match="overwritten"):
        next(iter(tuned.weights.values())).numpy()


def test_seeded_inputs_fit_and_repeat(language_file):
    (ids,), kwargs = pt2kit.seeded_inputs(language_file, seed=3, dims={"input_ids:0": 9})
    assert (ids.shape, kwargs) == ((9, 6), {})
    assert 0 <= ids.min() < ids.max() < 20
    for seed in (3, 4):
        (again,), _ = pt2kit.seeded_inputs(language_file, seed=seed, dims={"input_ids:0": 9})
        assert torch.equal(again, ids) == (seed == 3)


def test_profile_counts_calls_and_bytes(tmp_path):
    program = program_of(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), (randn(2, 4),))
    report = pt2kit.profile(program, randn(2, 4), timeline=tmp_path / "timeline.json")
    assert {(cost.name, cost.count, cost.bytes) for cost in report.modules} == {
        ("0", 1, 2 * 8 * 4),
        ("1", 1, 2 * 8 * 4),
    }
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "module"] == ["0", "1"]


def test_a_timeline_never_replaces_the_archive(convnet_file):
    with pytest.raises(InputError, match="also the input"):
        pt2kit.profile(convnet_file, timeline=convnet_file)


def test_a_saved_trace_knows_its_inputs(convnet_file, tmp_path):
    (model, (x,)), path = models.convnet(), tmp_path / "acts.safetensors"
    trace = pt2kit.capture(convnet_file, x, select="output:*", grad_of=torch.sum)
    assert pt2kit.save_trace(trace, path) == 2
    expected = {"output:output": model(x), "grad/output:output": torch.ones_like(model(x))}
    assert_identical(load_file(path), expected)
    assert pt2kit.compare(convnet_file, path, x).ok
    assert not pt2kit.compare(convnet_file, path, x + 1).comparable
    with pytest.raises(InputError, match="not a list"):
        pt2kit.save_trace([trace], path)


@pytest.mark.slow
@needs_ray
@pytest.mark.parametrize("form", [iter, pytest.param(list, marks=pytest.mark.exhaustive)])
def test_record_on_ray_gives_the_store_of_one_process(form, convnet_file, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.save(images(13), tmp_path / "images.pt")
    code = f"""
import sys, torch, pt2kit
program = sys.argv[1] if {form is iter} else pt2kit.load(sys.argv[1])
for out, options in (("here", {{}}), ("there", {{"ray": "local", "workers": 1}})):
    samples = {form.__name__}(image for image in torch.load("images.pt"))
    pt2kit.record(program, samples, out, select="blocks.*", shard_size=4, **options)
"""
    in_new_process(code, convnet_file, cwd=tmp_path)
    assert pt2kit.open_store(tmp_path / "there").rows == 13
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_workers_need_ray(convnet_file, tmp_path):
    with pytest.raises(InputError, match="ray='local'"):
        pt2kit.record(convnet_file, images(2), tmp_path / "acts", workers=2)
    assert not (tmp_path / "acts").exists()
