import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pt2kit
from pt2kit._data.datasets.files import open_dataset
from tests.interpret.record.cases import convnet, images, sentences, tagger

X = images(11)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": x, "name": "a"} for x in X)


def reused_buffer():
    buffer = torch.empty_like(X[0])
    return (buffer.copy_(x) for x in X)


def on_disk(folder, name):
    if name == "x.npy":
        np.save(folder / name, X.double().numpy())
    elif name == "x.safetensors":
        save_file({"x": X, "label": torch.arange(11)}, folder / name)
    elif name == "x.jsonl":
        (folder / name).write_text("".join(json.dumps(x.tolist()) + "\n" for x in X))
    else:
        (folder / name).mkdir()
        (folder / name / "notes.txt").write_text("not a sample")
        for index, x in enumerate(X if name == "samples" else X.split(3)):
            np.save(folder / name / f"{index}.npy", x.numpy())
    return folder / name


SOURCES = {
    "batches": lambda: [X[:0], *X.split(4)],
    "generator": lambda: ((x,) for x in X.split(4)),
    "dataset": lambda: TensorDataset(X, torch.arange(11)),
    "loader": lambda: DataLoader(TensorDataset(X, torch.arange(11)), batch_size=3),
    "stream": Stream,
    "array": X.numpy,
    "columns": lambda: {"x": X, "id": list("abcdefghijk")},
    "reused buffer": reused_buffer,
}


@pytest.mark.parametrize("name", [*SOURCES, "x.npy", "x.safetensors", "x.jsonl", "samples", "many"])
def test_every_source_gives_the_same_rows(tmp_path, name):
    model, program = convnet()
    source = SOURCES[name]() if name in SOURCES else on_disk(tmp_path, name)
    store = pt2kit.record(program, source, tmp_path / "acts", select="head", shard_size=4)
    assert_close(store["head"][:], model(X))


def lines():
    rows = [sentences(1, length) for length in (3, 3, 5, 2)]
    extras = [{"id": f"é\n{i}", "label": i} for i in range(4)]
    plain = [{name: value[0].tolist() for name, value in row.items()} for row in rows]
    return rows, [json.dumps(a | b, ensure_ascii=False) for a, b in zip(plain, extras, strict=True)]


@pytest.mark.parametrize(
    ("encoding", "end"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n\r\n"),
        ("utf-8", "\r"),
        ("utf-16-be", "\n"),
        ("utf-32", "\r"),
    ],
)
def test_json_lines_of_any_length_with_kept_columns(tmp_path, encoding, end):
    (model, program), (rows, texts) = tagger(), lines()
    (path := tmp_path / "data.jsonl").write_bytes(end.join(texts).encode(encoding))
    store = pt2kit.record(program, path, tmp_path / "acts", select="head", keep=["id", "label"])
    assert_close(store["head"][:], torch.cat([model(**row) for row in rows]))
    assert store.columns["id"][1:3] == ["é\n1", "é\n2"]
    assert store.columns["label"][:].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r"), ("utf-16", "\r\n\r\n")])
def test_json_lines_can_be_read_in_any_order(tmp_path, encoding, end):
    rows = [{"n": n, "text": "é" * n} for n in range(300)]
    text = end.join(json.dumps(row, ensure_ascii=False) for row in rows)
    (path := tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
    order = [*range(300), 0, 0, 64, 63, *torch.randperm(300).tolist()]
    dataset = open_dataset(path)
    assert [dataset[index] for index in order] == [rows[index] for index in order]


def test_bytes_that_are_not_text_spoil_only_their_own_line(tmp_path):
    texts = [text.encode() for text in lines()[1]]
    texts[2] = texts[2].replace("é".encode(), "é".encode("cp1252"))
    (path := tmp_path / "data.jsonl").write_bytes(b"\n".join(texts))
    store = pt2kit.record(tagger()[1], path, tmp_path / "acts", select="head", skip_bad=True)
    assert store.samples[:].tolist() == [0, 1, 3]
    assert "line 3 of 'data.jsonl' isn't JSON" in store.skipped[2]


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"input_ids": [1, 2', "isn't JSON"),
        ('{"input_ids": [1, 2, 3]}', "'attention_mask' is missing"),
        ('{"input_ids": [1, 2.5, 3], "attention_mask": [1, 1, 1]}', "holds 2.5"),
        ('{"input_ids": [1, 99, 3], "attention_mask": [1, 1, 1]}', "index out of range"),
        ('{"input_ids": [1, 2, 3], "attention_mask": [0, 0, 0]}', "every token as padding"),
        ('{"input_ids": [1, 2, 3], "attention_mask": [1, 1]}', "must be 3, but is 2"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, place, line, reason):
    (model, program), (rows, texts) = tagger(), lines()
    texts.insert(place, line)
    (path := tmp_path / "data.jsonl").write_text("\n".join(texts), encoding="utf-8")
    with pytest.raises(pt2kit.Error, match=f"sample {place} is bad: .*{reason}"):
        pt2kit.record(program, path, tmp_path / "acts", pool="mean")
    store = pt2kit.record(program, path, tmp_path / "acts", pool="mean", skip_bad=True)
    assert list(store.skipped) == [place]
    assert reason in store.skipped[place]
    assert store.samples[:].tolist() == [i for i in range(5) if i != place]
    assert_close(store["head"][:], torch.cat([model(**row) for row in rows]))


def test_one_bad_row_of_a_batch_costs_only_itself(tmp_path):
    model, program = tagger((4, 4))
    batches = [sentences(4, 4), sentences(4, 4)]
    batches[1]["input_ids"][2, 0] = 99
    store = pt2kit.record(program, iter(batches), tmp_path, select="head", skip_bad=True)
    assert list(store.skipped) == [6]
    assert_close(store["head"][4:], model(**batches[0])[[0, 1, 3]])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "is empty"),
        (5, "is not a dataset"),
        ("absent.npy", "doesn't exist"),
        ({"x": X, "y": X[:2]}, "one row for each sample"),
        ([{"image": X[0], "label": 1}], "but the program takes 'x'"),
        (X[:, 0], "none of the first 11 samples is good"),
        ((1 / 0 for _ in X), "can't read sample 0: the dataset raised ZeroDivisionError"),
    ],
)
def test_a_wrong_source_is_explained(tmp_path, source, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.record(convnet()[1], source, tmp_path, skip_bad=True)
