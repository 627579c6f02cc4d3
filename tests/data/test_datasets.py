"""Tables and folders as people keep them lose no row, and take no more memory than they must."""

import csv
import datetime
import decimal
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import pt2kit
from pt2kit._data.datasets.files import open_dataset
from pt2kit.errors import InputError
from tests.files import program_of

REVIEWS = [{"text": "a film", "label": 1}, {"text": "dull", "label": 0}]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def double():
    class Double(torch.nn.Module):
        def forward(self, x):
            return x * 2

    return program_of(Double(), (torch.ones(2, 2),))


def read(name, text=None, /, **columns):
    """The rows, and the notices as one text."""
    if text is not None:
        Path(name).write_bytes(text.encode())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        return list(open_dataset(Path(name), ["x"], columns)), " ".join(
            str(w.message) for w in said
        )


def test_stray_quotes_in_a_tsv_swallow_no_row():
    texts = ['"a fine film', "dull", 'shot on 12"', '"good"']
    rows, said = read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row["text"] for row in rows] == texts and "line 2" in said


@pytest.mark.parametrize("separator", ["\t", ","])
def test_what_the_csv_module_wrote_is_read_back_in_any_order(separator):
    texts = ['"no" she said', "two\nlines", "a\tb, c", "é\r\né"]
    rows = [{"text": texts[n % 4], "label": n} for n in range(300)]
    with open("a.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, ["text", "label"], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    dataset, order = open_dataset(Path("a.csv")), [0, 64, 63, *torch.randperm(300).tolist()]
    assert len(dataset) == 300
    assert [dataset[n] for n in order] == [rows[n] for n in order]


def test_quotes_that_could_be_read_either_way_are_named():
    with pytest.raises(InputError, match="line 2 .* may be text"):
        read("a.tsv", 'text\n"a film\ndull\non 12"\n')
    assert "look like rows" in read("a.csv", 'label,text\n1,"a film\n0,on 12"\n')[1]


@pytest.mark.parametrize(
    "title",
    ["Reviews\n", "Reviews,\n,\n", "Reviews, May\n\n", "Reviews; all\nExported,2024-05-01\n"],
)
def test_a_title_is_skipped(title):
    rows, said = read("a.csv", f"{title}text,label\na film,1\ndull,0\n")
    assert rows == REVIEWS and "title" in said


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("a film,1\ndull,0\n", {}, [{"text": "a film", "1": 1}, {"text": "dull", "1": 0}]),
        ("a film,1\ntext,0\n", {}, [{"text": "a film", "1": 1}, {"text": "text", "1": 0}]),
        (
            "fine,good\ndull,bad\n",
            {"text": "0"},
            [{"0": "fine", "1": "good"}, {"0": "dull", "1": "bad"}],
        ),
        ('"[1,2]"\n', {}, [{"0": [1, 2]}]),
        ('values\n"[1,2]"\n', {}, [{"values": [1, 2]}]),
        ("0,1\na film,1\n", {"text": "0"}, [{"0": "a film", "1": 1}]),
        ("text,2024\na film,1\n", {}, [{"text": "a film", "2024": 1}]),
        ("Title\nSentence\n1984\n", {"text": "sentence"}, [{"Sentence": "1984"}]),
    ],
)
def test_a_first_line_is_a_header_only_if_it_is_no_row(text, columns, expected):
    assert read("a.csv", text, **columns)[0] == expected


def test_a_row_of_totals_is_named_but_not_dropped():
    rows, said = read("a.csv", "text,label\na film,1\nTotal,1\n")
    assert len(rows) == 2 and "last row" in said


def test_names_match_in_any_letter_case(double):
    Path("a.csv").write_text('Data,\nX,LABEL\n"[1,2]",3\n')
    with pytest.warns(UserWarning, match="title"):
        store = pt2kit.record(double, "a.csv", "s", select="input:x", keep="label")
    assert (store["input:x"][:].tolist(), store.columns["label"][:].tolist()) == ([[1, 2]], [3])
    with pytest.raises(InputError, match="may mean"):
        pt2kit.record(double, [{"x": [1, 2], "Id": 1, "ID": 2}], "t", select="input:x", keep="id")


def test_a_dataset_value_names_columns_for_any_function(double):
    data = pt2kit.Dataset([{"pair": [1, 2], "id": 7}] * 3, columns={"x": "pair"})
    assert pt2kit.compare(double, double, dataset=data).samples == 3
    store = pt2kit.record(double, data, "s", select="input:x", grad_of="output[:,1]")
    assert store.gradients["input:x"][:].tolist() == [[0, 2]] * 3


def test_a_csv_is_not_held_in_memory():
    size = Path("a.csv").write_text("text,label\n" + f"{'a good film ' * 20},1\n" * 10_000)
    tracemalloc.start()
    total = sum(row["label"] for row in open_dataset(Path("a.csv")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 10_000 and peak < size / 5


def touch(names):
    for name in names.split():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("cat/0.png dog/0.png classes.json means.npy", [(None, "cat", 0), (None, "dog", 1)]),
        ("images/cat/0.png images/dog/0.png", [(None, "cat", 0), (None, "dog", 1)]),
        ("cat/images/0.png dog/images/0.png", [(None, "cat", 0), (None, "dog", 1)]),
        ("bus/0.png train/0.png", [(None, "bus", 0), (None, "train", 1)]),
        ("train/cat/0.png val2017/dog/0.png", [("train", "cat", 0), ("validation", "dog", 1)]),
        ("all/test/0.png all/train/0.png", [("test", None, None), ("train", None, None)]),
        ("0.png 0.json __1.png __1.json about.json", [(None, None, None)] * 2),
        ("cat/0.png loose.png", [(None, None, None)] * 2),
    ],
)
def test_splits_and_classes_of_a_folder(names, expected):
    touch(names)
    rows = read("data")[0]
    assert [(row.get("split"), row.get("class"), row.get("label")) for row in rows] == expected


def test_a_linked_folder_is_followed_but_not_in_a_circle(tmp_path):
    touch("cat/0.png ../elsewhere/1.png")
    Path("data/dog").symlink_to(tmp_path / "elsewhere")
    Path("data/cat/again").symlink_to(tmp_path / "data")
    assert [row["file"] for row in read("data")[0]] == ["cat/0.png", "dog/1.png"]


def test_metadata_gives_the_columns():
    touch("train/a/0.png train/1.png test/0.png")
    Path("data/train/metadata.csv").write_text("File_Name,label\na\\0.png,3\n")
    Path("data/test/metadata.jsonl").write_text('{"file_name": "./0.png", "label": 4}\n')
    rows, said = read("data")
    assert [(row["file"], row["label"]) for row in rows] == [
        ("test/0.png", 4),
        ("train/a/0.png", 3),
    ]
    assert "1.png" in said
    Path("data/train/metadata.csv").write_text("file_name,label\ngone.png,3\n")
    with pytest.raises(InputError, match="gone.png"):
        read("data")


def test_a_folder_of_tables_names_them():
    touch("train.csv test.csv info.json")
    with pytest.raises(InputError, match="'test.csv', 'train.csv'"):
        read("data")


def test_parquet_types(double):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    table = {
        "x": pa.FixedShapeTensorArray.from_numpy_ndarray(x),
        "time": pa.array([1, None, 10**9], pa.timestamp("ns")),
        "days": [[datetime.date(2020, 1, 2)]] * 3,
        "price": [decimal.Decimal("1.5")] * 3,
        "exact": [decimal.Decimal("0.12345678901234567890")] * 3,
        "count": [1, None, 3],
        "id": [2**60 + 1, None, 3],
    }
    pq.write_table(pa.table(table), "a.parquet", row_group_size=2)
    store = pt2kit.record(double, "a.parquet", "s", select="input:x", keep=list(table)[1:])
    assert store["input:x"][:].tolist() == x.tolist()
    kept = {name: series[:] for name, series in store.columns.items()}
    assert kept["time"] == ["1970-01-01 00:00:00.000000001", None, "1970-01-01 00:00:01.000000000"]
    assert (kept["days"][0], kept["exact"][0]) == (["2020-01-02"], "0.12345678901234567890")
    assert kept["price"].tolist() == [1.5] * 3
    np.testing.assert_array_equal(kept["count"], [1, np.nan, 3])
    assert int(kept["id"][0]) == 2**60 + 1


def test_a_folder_of_parquet_parts():
    touch("_SUCCESS README.md _temporary/0.parquet year=2020/.crc year=2021/.crc")
    pq.write_table(pa.table({"note": [None]}), "data/year=2020/test-0.parquet")
    pq.write_table(pa.table({"note": ["a", "b"]}), "data/year=2021/train-0.parquet")
    assert read("data")[0] == [
        {"note": None, "year": 2020, "split": "test"},
        {"note": "a", "year": 2021, "split": "train"},
        {"note": "b", "year": 2021, "split": "train"},
    ]
