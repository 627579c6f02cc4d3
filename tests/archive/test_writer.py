import copy
import dataclasses
import io
import json
import shutil
import zipfile

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim
from torch.export.pt2_archive._package import load_pt2

import pt2kit
from pt2kit._archive.container import ZipWriter
from pt2kit._runtime.containers import unflatten
from tests import models
from tests.cases import weight_layouts
from tests.files import (
    ARCHIVES,
    DATA,
    READABLE,
    altered,
    in_new_process,
    in_stock,
    members,
    needs_torch,
    on_samples,
    program_of,
    recorded,
    saved,
    written,
)
from tests.models import Lambda, assert_identical, randn, tree_leaves
from tests.runtime.test_operators import PROGRAMS, quantized, skip_if_torch_cannot
from tests.runtime.test_run import Nested, Pair, nested_inputs


def weight_bytes(data):
    contents = members(data).items()
    return sum(len(blob) for name, blob in contents if "/weight_" in name or "/tensor_" in name)


@pytest.mark.parametrize("name", READABLE)
def test_every_reference_archive_upgrades_for_stock_torch(name):
    program, inputs = pt2kit.load(ARCHIVES / name), recorded(name)[0]
    data, expected = written(program), tree_leaves(pt2kit.run(program, inputs))
    assert written(pt2kit.load(data)) == data == written(program)
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None and pt2kit.audit(data).ok
    assert_identical(tree_leaves(pt2kit.run(pt2kit.load(data), inputs)), expected)
    for exported in (torch.export.load(io.BytesIO(data)), pt2kit.to_exported(program)):
        args, kwargs = unflatten(program.in_tree, iter(copy.deepcopy(inputs)))
        if "joint" in name:  # Stock's module() can't return a joint graph's gradients.
            outputs = exported.graph_module(*exported.parameters(), *args)
        else:
            outputs = exported.module()(*args, **kwargs)
        assert_identical(tree_leaves(outputs), expected)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_graph_is_written_as_stock_wrote_it(name, decompose):
    skip_if_torch_cannot(name, decompose)
    exported = torch.export.export(
        Lambda(PROGRAMS[name]), (randn(6, 3),), dynamic_shapes=(({0: Dim.AUTO},),)
    )
    data = saved(exported.run_decompositions() if decompose else exported)
    before, after = (
        json.loads(members(d)["archive/models/model.json"])
        for d in (data, written(pt2kit.load(data)))
    )
    for key in ("nodes", "inputs", "outputs"):
        assert without_tables(after["graph_module"]["graph"][key]) == without_tables(
            before["graph_module"]["graph"][key]
        )
    assert after["graph_module"]["signature"] == before["graph_module"]["signature"]
    assert after["range_constraints"] == before["range_constraints"]
    assert len(after["guards_code"]) == len(before["guards_code"])
    assert written(pt2kit.load(written(pt2kit.load(data)))) == written(pt2kit.load(data))


def without_tables(item):
    if isinstance(item, dict):
        return {
            key: without_tables(value)
            for key, value in item.items()
            if value is not None and not key.endswith("_values")
        }
    return list(map(without_tables, item)) if isinstance(item, list) else item


def bytes_read(models):
    """How many distinct bytes the models' tensors cover, counted one by one."""
    covered = set()
    for module in (inner for model in models for inner in model.modules()):
        attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
        for tensor in (*module.parameters(), *module.buffers(), *attributes):
            storage, size = tensor.untyped_storage(), tensor.element_size()
            places = torch.arange(storage.nbytes() // size).as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset()
            )
            covered |= {
                (storage.data_ptr(), tensor.dtype, place, size)
                for place in places.flatten().tolist()
            }
    return sum(size for *_, size in covered)


def thin_columns():
    table = randn(64, 4096)
    parts = {
        name: weight_layouts.Project(table[:, at : at + 64]) for name, at in (("a", 0), ("b", 900))
    }
    return {"model": (weight_layouts.SideBySide(**parts), (weight_layouts.rows(),))}


def constant_views_a_buffer():
    model = Lambda(lambda m, x: m.state.add_(x).sum() + m.window, state=torch.zeros(64))
    model.register_buffer("window", model.state[3:5], persistent=False)
    return {"model": (model, (randn(64),))}


LAYOUTS = [case for case in weight_layouts.CASES if case is not weight_layouts.packed_fp4]


@pytest.mark.parametrize(
    "case", [*LAYOUTS, thin_columns, constant_views_a_buffer], ids=lambda case: case.__name__
)
def test_each_layout_keeps_its_values_and_only_its_bytes(case):
    if case in (weight_layouts.bf16_and_fp8, weight_layouts.two_dtypes_one_storage):
        needs_torch("2.13", "serialise these dtypes")
    data = written({name: pt2kit.load(torch.export.export(*call)) for name, call in case().items()})
    programs, eager = pt2kit.load_all(data), case()
    loaded = pt2kit.to_module(programs)
    for _ in range(2):
        for name, (model, args) in eager.items():
            torch.testing.assert_close(loaded[name](*args), model(*args))
    padding = 64 * sum(len(program.weights) for program in programs.values())
    assert weight_bytes(data) <= bytes_read(model for model, _ in eager.values()) + padding
    assert sum(len(blob) for name, blob in members(data).items() if "sample" in name) < 6000
    assert written(programs) == data
    for name, exported in load_pt2(io.BytesIO(data)).exported_programs.items():
        model, args = case()[name]
        if case is not constant_views_a_buffer:
            torch.testing.assert_close(exported.module()(*args), model(*args))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: weight_layouts.packed_fp4()["model"], "float4_e2m1fn_x2"),
        (
            lambda: (Lambda(lambda m, x: x * 2, table=randn(2, 2).to_sparse()), (randn(2),)),
            "'table', a sparse",
        ),
        (
            lambda: (Lambda(lambda m, x: Pair(x + 1, x + 2)), (randn(2),)),
            "'Pair' has no serialised name",
        ),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(make, message):
    with pytest.raises(pt2kit.Error, match=message):
        written(torch.export.export(*make()))


def test_a_weight_whose_layout_the_graph_can_see_is_left_as_it_is():
    model = Lambda(lambda m, x: x + m.part.as_strided((2,), (1,), 700), part=randn(1000)[500:502])
    assert_identical(on_samples(in_stock(program_of(model, (randn(2),)))), model(randn(2)))


def test_equal_content_is_stored_once_but_not_tied_nor_merged_when_mutated():
    def build():
        torch.manual_seed(0)
        model = Lambda(
            lambda m, x: m.linear(x) + m.state.add_(1),
            linear=nn.Linear(32, 32),
            state=torch.zeros(32),
        )
        return program_of(model, (randn(32),))

    data = written({"a": build(), "b": build()})
    assert weight_bytes(data) == 4 * (32 * 32 + 32 + 2 * 32)
    both = pt2kit.to_module(pt2kit.load_all(data))
    both["a"].linear.weight.data.zero_()
    both["a"](randn(32))
    assert_identical(both["b"](randn(32)), pt2kit.run(build()))


def test_subclasses_and_nested_inputs_survive():
    model, x = quantized("int8"), randn(3, 64)
    exported = torch.export.export(model, (x,))
    for program in (pt2kit.load(exported), pt2kit.load(saved(exported))):
        assert_identical(
            (on_samples(in_stock(program)), pt2kit.run(pt2kit.load(written(program)))),
            (model(x),) * 2,
        )
    args, kwargs = nested_inputs()
    program = program_of(Nested(), args, kwargs)
    for result in (
        in_stock(program).module()(*args, **kwargs),
        pt2kit.run(pt2kit.load(written(program))),
    ):
        assert_identical(tree_leaves(result), tree_leaves(Nested()(*args, **kwargs)))


def test_unknown_fields_extra_files_and_metadata_are_kept():
    needs_torch("2.13", "write the schema that we do")

    def add(document):
        graph = document["graph_module"]["graph"]
        for record in (
            document,
            graph,
            graph["nodes"][1],
            graph["nodes"][1]["inputs"][0],
            graph["tensor_values"]["x"],
        ):
            record["novel"] = [len(record)]
        graph["nodes"][1]["metadata"]["custom"] = '{"tag": 1}'

    torch.export.save(
        torch.export.export(*models.convnet()),
        buffer := io.BytesIO(),
        extra_files={"notes.txt": "hello"},
    )
    source = altered(buffer.getvalue(), "model.json", add)
    contents = members(written(pt2kit.load(source)))
    assert contents["archive/extra/notes.txt"] == b"hello"
    assert json.loads(contents["archive/models/model.json"]) == json.loads(
        members(source)["archive/models/model.json"]
    )


def test_stripping_leaves_no_leak_but_keeps_modules_and_guards():
    model = nn.Sequential(Lambda(lambda m, x: x + 1 if x.shape[0] % 2 == 0 else x))
    program = program_of(model, (torch.full((4,), 7.25),), dynamic_shapes=({0: Dim.AUTO},))
    data = written(program, strip=True)
    assert [finding for finding in pt2kit.audit(data).findings if finding.kind == "leak"] == []
    assert b"test_writer" not in data and torch.tensor(7.25).numpy().tobytes() not in data
    assert list(pt2kit.capture(pt2kit.load(data), (randn(6),)).activations) == ["0"]
    with pytest.raises(pt2kit.Error, match="no sample inputs"):
        pt2kit.run(pt2kit.load(data))
    with pytest.raises(AssertionError, match="Guard failed"):
        torch.export.load(io.BytesIO(data)).module()(randn(5))


def test_without_weights_stock_gets_meta_tensors(language_file):
    program = pt2kit.load(language_file)
    data = written(program, weights=False)
    assert weight_bytes(data) == 0 and written(pt2kit.load(data)) == data
    assert all(tensor.is_meta for tensor in torch.export.load(io.BytesIO(data)).state_dict.values())
    assert pt2kit.inspect(data).parameters == pt2kit.inspect(program).parameters


def test_retargeting_there_and_back():
    program = pt2kit.load(ARCHIVES / "torch-2.13/cond.pt2")
    on_gpu = written(program, device="cuda")
    assert b'"cpu"' not in on_gpu and b"cuda:0" in on_gpu
    assert written(pt2kit.load(on_gpu), device="cpu") == written(program)


def test_plain_outputs_load_without_the_class():
    program = pt2kit.load(ARCHIVES / "torch-2.13/dynamic.pt2")
    tree = type(program.out_tree)(
        "absent.Output", program.out_tree.children, ("a", "b"), '["a", "b"]'
    )
    foreign = dataclasses.replace(program, out_tree=tree)
    for exported in (in_stock(foreign, plain_outputs=True), pt2kit.to_exported(foreign)):
        assert list(on_samples(exported)) == ["a", "b"]


def test_a_full_disk_leaves_the_old_file_whole(pt2, tmp_path, monkeypatch):
    path = shutil.copy(ARCHIVES / "torch-2.8/cnn.pt2", tmp_path / "m.pt2")
    before = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(
            ZipWriter, "close", lambda _: (_ for _ in ()).throw(OSError(28, "No space left"))
        )
        assert "No space left" in pt2("pack", path, "-o", path, status=2)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    pt2("pack", path, "-o", path)
    assert path.read_bytes() == written(pt2kit.load(before))


def test_packing_and_taking_a_program_back_out(pt2, tmp_path):
    model, (ids,) = models.language_model()
    for name, length in (("a", 6), ("b", 1)):
        torch.export.save(torch.export.export(model, (ids[:, :length],)), f"{name}.pt2")
    report = pt2("pack", "prefill=a.pt2", "decode=b.pt2", "-o", "both.pt2", "--json")
    assert report["savings"]["weights that several programs have, stored once"] == 4 * sum(
        p.numel() for p in model.parameters()
    )
    assert report["bytes_before"] - report["bytes_after"] == sum(report["savings"].values())
    assert "'model'" in pt2("pack", "both.pt2", "--program", "decode", "-o", "one.pt2")
    assert_identical(on_samples(torch.export.load("one.pt2")), model(ids[:, :1]))
    assert "two programs" in pt2("pack", "x=a.pt2", "x=b.pt2", "-o", "no.pt2", status=2)
    code = """
import sys, pt2kit
pt2kit.save(pt2kit.load_all("both.pt2"), "c.pt2", strip=True)
print("torch" in sys.modules)
"""
    assert in_new_process(code, cwd=tmp_path) == "False"


def test_weights_out_and_in(pt2):
    from tests.samples.archives.make_archives import build

    model, args, _, _ = build("tied")
    pt2("pack", ARCHIVES / "torch-2.13/tied.pt2", "--save-weights", "w.safetensors")
    weights = load_file("w.safetensors")
    assert_identical(weights, dict(model.state_dict()))
    doubled = {name: tensor * 2 for name, tensor in weights.items()}
    model.load_state_dict(doubled)
    swap = (
        "pack",
        ARCHIVES / "torch-2.13/tied.pt2",
        "--load-weights",
        "w.safetensors",
        "-o",
        "new.pt2",
    )
    save_file(
        {name: tensor for name, tensor in doubled.items() if name != "head.weight"}, "w.safetensors"
    )
    pt2(*swap)
    torch.testing.assert_close(pt2kit.run(pt2kit.load("new.pt2")), model(*args))
    for change, message in (
        ({"gain": torch.zeros(6)}, "gain: float32[6], not bfloat16[6]"),
        ({"stray": torch.zeros(1)}, "no place for 'stray'"),
        ({"head.weight": weights["head.weight"]}, "unlike values"),
    ):
        save_file(doubled | change, "w.safetensors")
        assert message in pt2(*swap, status=2)


def test_an_archive_of_manifest_version_1_opens_whole():
    programs = pt2kit.load_all(DATA / "formats" / "manifest-1.pt2")
    modules = pt2kit.to_module(programs)
    assert [modules[name](torch.ones(4)).tolist() for name in ("write", "write", "read")] == [
        [5, 5],
        [10, 10],
        [2, 4, 6, 8],
    ]
    assert programs["write"].outputs[0].name == "total" and programs["read"].read_samples() is None
    assert programs["read"].weights["gain"].storage != programs["write"].weights["gain"].storage


@pytest.mark.slow
def test_a_graph_that_is_a_good_share_of_the_file_is_deflated():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(200)))
    x = torch.randn(2, 64)
    data = written(pt2kit.load(torch.export.export(model, (x,))))
    members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    deflated = [own.filename for own in members if own.compress_type == zipfile.ZIP_DEFLATED]
    assert deflated == ["archive/models/model.json"]
    assert torch.equal(torch.export.load(io.BytesIO(data)).module()(x), model(x))
    assert torch.equal(pt2kit.run(data, (x,)), model(x))
