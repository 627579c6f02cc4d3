"""A damaged archive gives a result or a pt2kit.Error, and nothing else."""

import contextlib
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pt2kit
from pt2kit._archive import limits
from tests.files import ARCHIVES, altered, members, with_graph, zipped
from tests.fuzz import read_everything

NAMES = [
    "2.2/tied",
    "2.5/dynamic",
    "2.6/cond",
    "2.8/unbacked",
    "2.13/cond",
    "2.13/dynamic",
    "2.13/tied",
    "2.13/stateful_core",
]
PATHS = st.sampled_from([ARCHIVES / f"torch-{name}.pt2" for name in NAMES])
ODD = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        3,
        2**40,
        2**70,
        1.5,
        "",
        "x",
        "linear",
        "s0 +",
        [],
        [0],
        {},
        {"as_int": 1},
        {"as_tensor": {"name": "x"}},
    ]
)
CNN = ARCHIVES / "torch-2.13/cnn.pt2"


def flipped(data, draw):
    changed = bytearray(data)
    for _ in range(draw(st.integers(1, 4)) if data else 0):
        changed[draw(st.randoms(use_true_random=False)).randrange(len(data))] ^= draw(
            st.integers(1, 255)
        )
    return bytes(changed)


def places(item):
    children = (
        item.items()
        if isinstance(item, dict)
        else enumerate(item)
        if isinstance(item, list)
        else ()
    )
    for key, child in children:
        yield item, key
        yield from places(child)


@pytest.mark.slow
@settings(max_examples=150)
@given(PATHS, st.data())
def test_cut_or_flipped_files(path, data):
    whole = path.read_bytes()
    read_everything(whole[: data.draw(st.integers(0, len(whole)))])
    read_everything(flipped(whole, data.draw))


@pytest.mark.slow
@settings(max_examples=150)
@given(PATHS, st.data())
def test_flipped_or_missing_members(path, data):
    contents = members(path)
    name = data.draw(st.sampled_from(sorted(contents)))
    if contents[name].startswith(b"PK"):
        inner = members(contents[name])
        pickle = next(key for key in inner if key.endswith(".pkl"))
        read_everything(
            zipped(contents | {name: zipped(inner | {pickle: flipped(inner[pickle], data.draw)})})
        )
    read_everything(zipped(contents | {name: flipped(contents[name], data.draw)}))
    read_everything(zipped({key: value for key, value in contents.items() if key != name}))


@pytest.mark.slow
@settings(max_examples=600)
@given(PATHS, st.randoms(use_true_random=False), ODD, st.booleans())
def test_wrong_json(path, random, odd, remove):
    contents = members(path)
    documents = {name: json.loads(data) for name, data in contents.items() if data.startswith(b"{")}
    holder, key = random.choice(
        [place for document in documents.values() for place in places(document)]
    )
    holder[key] = odd
    if remove:
        del holder[key]
    data = zipped(contents | {name: json.dumps(document) for name, document in documents.items()})
    read_everything(data)
    with contextlib.suppress(pt2kit.Error):
        pt2kit.capture(pt2kit.load(data))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("storage_offset", {"as_int": 1}, "needs 84 bytes, but its storage has 80"),
        ("strides", [{"as_int": 2**40}, {"as_int": 1}], "needs"),
        ("strides", [{"as_int": -4}, {"as_int": 1}], "not a size"),
        ("sizes", [{"as_int": 2}, {"as_int": 4}], "but the graph has"),
        ("dtype", 99, "dtype number 99"),
    ],
)
def test_geometry_is_checked_against_the_storage(field, value, message):
    def change(document):
        document["config"]["head.weight"]["tensor_meta"][field] = value

    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.load(altered(CNN, "weights_config.json", change))


def test_a_dangling_name_is_named():
    with pytest.raises(pt2kit.Error, match="'conv2d', which nothing defines"):
        pt2kit.load(with_graph(CNN, lambda graph: graph["nodes"].pop(0)))


def test_a_target_of_no_known_form_is_still_described():
    odd = with_graph(CNN, lambda graph: graph["nodes"][0].update(target="odd"))
    assert "#odd" in repr(pt2kit.inspect(odd))


def test_a_changed_digit_in_the_graph_is_caught_by_its_crc():
    with pytest.raises(pt2kit.Error, match="CRC"):
        pt2kit.load(CNN.read_bytes().replace(b"1e-05", b"1e-02"))


@pytest.mark.slow
def test_a_zip_bomb_is_refused_before_it_is_inflated():
    bomb = zipped(members(CNN) | {"cnn/extra/bomb": bytes(400 << 20)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(pt2kit.Error, match="inflated size.*over the limit"):
        pt2kit.load(bomb)


@pytest.mark.parametrize(
    ("limit", "message"), [("NODES", "nodes"), ("JSON_BYTES", "size"), ("NESTING", "nesting")]
)
def test_each_limit_is_enforced(limit, message, monkeypatch):
    monkeypatch.setattr(limits, limit, 0)
    with pytest.raises(pt2kit.Error, match=f"{message}.*over the limit"):
        pt2kit.load(ARCHIVES / "torch-2.13/cond.pt2")


def test_deep_json_is_refused():
    with pytest.raises(pt2kit.Error, match="nested too deeply"):
        pt2kit.load(altered(CNN, "model.json", b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}"))
