import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import pt2kit
from tests.files import DATA, program_of
from tests.interpret.record.cases import BATCH, contents, convnet, images

X = images(10)


def record(folder, data=X, program=None, **options):
    options = {"select": "head", "batch_size": 2, "shard_size": 4} | options
    return pt2kit.record(program or convnet()[1], data, folder, **options)


def stopping_at(count):
    yield from X[:count]
    raise KeyboardInterrupt


@pytest.fixture
def unfinished(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        record(tmp_path / "acts", stopping_at(9))
    return tmp_path / "acts"


def test_rows_are_indexed_as_a_tensor_is(tmp_path):
    series, expected = record(tmp_path)["head@0"], convnet()[0](X)
    mask = torch.arange(10) % 3 == 0
    for index in (3, -1, slice(2, 9, 3), slice(5, 5), [9, 0, 9], mask, (slice(3, 6), 1)):
        assert_close(series[index], expected[index])
    assert_close(torch.stack(list(series)), expected)
    with pytest.raises(IndexError, match="no row 10"):
        series[10]


def test_only_the_shards_that_are_indexed_are_read(tmp_path):
    store = record(tmp_path)
    (tmp_path / "shard-000001.safetensors").write_bytes(b"cut")
    assert_close(store["head"][8:], convnet()[0](X[8:]))
    with pytest.raises(pt2kit.Error, match="shard-000001.* is damaged"):
        store["head"][5]


def test_a_store_is_read_without_us(tmp_path):
    record(tmp_path)
    shards = json.loads((tmp_path / "manifest.json").read_text())["shards"]
    rows = [load_file(tmp_path / shard["file"])["0/act/head"] for shard in shards]
    assert_close(torch.cat(rows), convnet()[0](X))


def test_an_unfinished_store_says_so(unfinished):
    with pytest.raises(pt2kit.Error, match="is unfinished"):
        pt2kit.open_store(unfinished)
    store = pt2kit.open_store(unfinished, partial=True)
    assert (store.complete, store.rows) == (False, 8)
    assert "unfinished" in repr(store)


def test_resuming_computes_only_what_is_missing(unfinished, tmp_path):
    done = []
    record(unfinished, iter(X), progress=lambda count, *_: done.append(count))
    record(tmp_path / "whole", iter(X))
    assert done == [2]
    assert contents(unfinished) == contents(tmp_path / "whole")


def test_a_lost_shard_is_remade(tmp_path):
    record(tmp_path)
    whole = contents(tmp_path)
    (tmp_path / "shard-000001.safetensors").unlink()
    record(tmp_path)
    assert contents(tmp_path) == whole


def retrained():
    model = copy.deepcopy(convnet()[0])
    model.head.bias.data[0] += 1
    return program_of(model, (images(2),), dynamic_shapes=({0: BATCH},))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"program": retrained()}, "another program"),
        (lambda: {"select": "stem"}, "another selection: 'head', not 'stem'"),
        (lambda: {"pool": "max:1"}, "another pool"),
        (lambda: {"batch_size": 4}, "another batch size"),
        (lambda: {"data": iter(X.flip(0))}, "another first sample"),
        (lambda: {"data": iter(X[[0, 1, 2, 3, 5, 4, 6, 7, 8]])}, "the data differs"),
        (lambda: {"data": iter(X[:4])}, "other data"),
    ],
)
def test_resuming_another_job_is_refused(unfinished, change, message):
    before = contents(unfinished)
    with pytest.raises(pt2kit.Error, match=message):
        record(unfinished, **{"data": iter(X)} | change())
    assert contents(unfinished) == before


def test_resuming_with_another_function_is_refused(tmp_path):
    def logit(index):
        return lambda output, _: output[:, index]

    record(tmp_path, grad_of=logit(0))
    record(tmp_path, grad_of=logit(0))
    with pytest.raises(pt2kit.Error, match="another grad of"):
        record(tmp_path, grad_of=logit(1))


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_another_folder_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(pt2kit.Error, match="is not a store"):
        record(tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"shards": [{"file": "../x.safetensors", "rows": 1, "batches": 1}]}, "can't read"),
    ],
)
def test_a_manifest_that_we_dont_know_is_refused(tmp_path, change, message):
    manifest = shutil.copytree(DATA / "stores/v1/rows", tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.open_store(manifest.parent)


def test_stores_of_version_1_open():
    """They hold `twice`, which is 2x, with the loss sum(twice ** 2). Never write them again."""
    store = pt2kit.open_store(DATA / "stores/v1/rows")
    doubled = [[2, 4], [6, 8], [10, 12, 14], [16, 18]]
    assert [row.tolist() for row in store["twice"]] == doubled
    assert store.gradients["twice"][2].tolist() == [20, 24, 28]
    assert store.losses[:].tolist() == [20, 100, 440, 580]
    assert store["weight:twice.factor"][:].tolist() == [2, 2, 2]
    assert store.columns["id"][:] == ["a", "b", "d", "e"]
    assert (store.samples[:].tolist(), list(store.skipped)) == ([0, 1, 3, 4], [2])
    found = pt2kit.open_store(DATA / "stores/v1/stats").stats["twice"]
    assert (found.count, found.min, found.mean, found.max) == (9, 2, 10, 18)
    assert found.edges[:-1][found.counts > 0].tolist() == list(range(2, 20, 2))
