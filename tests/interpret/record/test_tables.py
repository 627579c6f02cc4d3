"""Data as people keep it, uneven texts, and each row's own gradient of a weight."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import pt2kit
from pt2kit._data.datasets.files import open_dataset
from pt2kit._interpret.record.reducer import Reducer
from pt2kit.errors import InputError
from tests import pretrained
from tests.pretrained import bert, tokenizer

TEXTS = [" ".join(["a good , bad film".split()[n % 5]] * (1 + n * 7 % 11)) for n in range(40)]
CSV = "label,sentence\n" + "".join(f'{n % 2},"{text}"\n' for n, text in enumerate(TEXTS))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return pretrained.archive(bert(), tmp_path_factory.mktemp("bert"))


def rows_of(path, *names, **columns):
    return list(open_dataset(path, names, columns))


def alone(model, text, **options):
    return model(**tokenizer()(text, return_tensors="pt", **options), output_hidden_states=True)


@pytest.mark.slow
def test_uneven_texts_run_in_few_batches_and_each_row_is_its_own(classifier, pt2, monkeypatch):
    sizes, reduce = [], Reducer.reduce
    monkeypatch.setattr(Reducer, "reduce", lambda s, r: sizes.append(r) or reduce(s, r))
    Path("a.csv").write_text(CSV)
    options = ["--select", "bert.encoder.layer.0", "--select", "classifier", "--keep", "label"]
    pt2("capture", classifier, "--dataset", "a.csv", "--column=text=sentence", *options, "-o", "s")
    store, model = pt2kit.open_store("s"), bert()
    assert len(sizes) == 1 + 1 + 3  # The first rows, the trial, and the batches.
    assert store.columns["label"][:].tolist() == [n % 2 for n in range(40)]
    for n, text in enumerate(TEXTS):
        expected = alone(model, text)
        torch.testing.assert_close(store["bert.encoder.layer.0"][n], expected.hidden_states[1][0])
        torch.testing.assert_close(store["classifier"][n], expected.logits[0])


def test_rows_that_padding_would_change_are_not_padded(tmp_path):
    class Careless(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return (input_ids * attention_mask).float().mean(1)

    ones = torch.ones(2, 3, dtype=torch.int64)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    exported = torch.export.export(Careless(), (ones, ones + 1), dynamic_shapes=(sizes, sizes))
    rows = [{"input_ids": [6] * n, "attention_mask": [1] * n} for n in (2, 5, 3, 4)]
    store = pt2kit.record(exported, rows, tmp_path / "s", select="output:*")
    assert [series[:].tolist() for series in store.values()] == [[6.0] * 4]


@pytest.mark.slow
def test_a_long_text_is_cut_only_if_asked(classifier, tmp_path):
    path, text = tmp_path / "a.txt", "very long " * 30
    path.write_text(f"a film\n\n{text}\n")
    with pytest.raises(InputError, match="sample 1 is bad"):
        pt2kit.record(classifier, path, tmp_path / "whole", select="classifier")
    store = pt2kit.record(classifier, path, tmp_path / "cut", select="classifier", truncate=True)
    expected = alone(bert(), text, truncation=True).logits[0]
    torch.testing.assert_close(store["classifier"][1], expected)


def test_a_second_text_comes_from_the_column_text_pair(classifier, tmp_path):
    (path := tmp_path / "a.csv").write_text("Query,Text_Pair\na film,very good\nbad,a long film\n")
    data = pt2kit.Dataset(path, columns={"text": "query"})
    store = pt2kit.record(classifier, data, tmp_path / "s", select="classifier")
    for n, (text, second) in enumerate([("a film", "very good"), ("bad", "a long film")]):
        expected = alone(bert(), text, text_pair=second).logits[0]
        torch.testing.assert_close(store["classifier"][n], expected)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text_pair": "a"}, "only one of 'text' and 'text_pair'"),
        ({"text": "a", "text_pair": None}, "only one of 'text' and 'text_pair'"),
        ({"text": None, "label": 1}, "its text is missing"),
    ],
)
def test_a_missing_text_is_a_bad_sample(row, cause, classifier, tmp_path):
    with pytest.raises(InputError, match=cause):
        pt2kit.record(classifier, [row], tmp_path / "s", select="classifier")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_csv_reads_the_same_however_it_was_saved(encoding, end, tmp_path):
    lines = ["text,code,score", '"Ça, ""va""",007,1', "", "2024,12,0.5", ",,", ""]
    (tmp_path / "a.csv").write_bytes(end.join(lines).encode(encoding))
    assert rows_of(tmp_path / "a.csv") == [
        {"text": 'Ça, "va"', "code": "007", "score": 1.0},
        {"text": "2024", "code": "12", "score": 0.5},
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"text,\na,1\n", "column 2 .* has no name"),
        (b"text,label\na, b,1\n", "line 2 .* has 3 cells"),
        (b"text,text\na,b\n", "two columns"),
        (b'text\n"a\nb\n', "unexpected end"),
        (b"text\ncaf\xe9\n", "line 2 .* isn't UTF-8"),
        ("text\ncafé\n".encode("utf-16"), "line 1 .* isn't UTF-8"),
    ],
)
def test_a_faulty_csv_is_refused_with_its_cause(data, cause, tmp_path):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        open_dataset(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize(
    "text",
    [
        'text,score\n"a; b, c",-0.5\nd,2\n',
        'text;score\n"a; b, c";\u22120.5\nd;2\n',
        "text\tscore\na; b, c\t-.5\nd\t+2\n",
        'text, score\n"a; b, c", -5E-1\nd, 2\n',
        "sep=|\ntext|score\na; b, c|-0.5\nd|2\n",
        ',text,score\n0,"a; b, c",-0.5\n1,d,2\n',
    ],
)
def test_the_header_shows_the_separator(text, suffix, tmp_path):
    (path := tmp_path / f"a{suffix}").write_text(text, "utf-8")
    assert rows_of(path) == [{"text": "a; b, c", "score": -0.5}, {"text": "d", "score": 2}]


def test_a_tsv_that_quotes_nothing(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"no" she said\t1\n')
    with pytest.warns(UserWarning, match="took the quotes"):
        assert rows_of(tmp_path / "a.tsv") == [{"text": '"no" she said', "label": 1}]


@pytest.mark.parametrize("cell", ["1,234", "n/a", "(3)", ""])
def test_a_cell_that_spoils_a_column_of_numbers_is_named(cell, tmp_path):
    (tmp_path / "a.csv").write_text(f'text,score\na,1\nb,"{cell}"\n')
    with pytest.warns(UserWarning, match="'score' as text, since line 3"):
        assert [row["score"] for row in open_dataset(tmp_path / "a.csv")] == ["1", cell]


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb",
    [
        ["compare", "{}", "{}"],
        ["edit", "cast", "{}", "--dtype=bfloat16", "-o", "out.pt2"],
        ["edit", "rewrite", "{}", "op:tanh=torch:tanh", "-o", "out.pt2"],
        ["lower", "{}", "--backend", "same.py:convert"],
    ],
    ids=lambda verb: " ".join(verb[:2]),
)
def test_every_verb_reads_a_dataset_alike(verb, classifier, pt2):
    Path("same.py").write_text("def convert(exported):\n    return exported.module()\n")
    Path("a.csv").write_text(f"Sentence\na film\n{'very long ' * 30}\n")
    command = [*(part.format(classifier) for part in verb), "--dataset", "a.csv"]
    assert "--column text=NAME" in pt2(*command, status=2)
    command += ["--column", "text=sentence"]
    assert "--truncate" in pt2(*command, status=2)
    assert "2 samples" in " ".join(pt2(*command, "--truncate").split())


def test_sounds_in_class_folders_in_a_table_or_in_memory(tmp_path, pt2):
    from scipy.io import wavfile

    class Loudness(torch.nn.Module):
        def forward(self, input_values):
            return input_values.mean(1)

    levels = {"no/1.wav": 0.25, "yes/1.wav": -0.5}
    waves = [torch.full((50,), level).numpy() for level in levels.values()]
    for name, wave in zip(levels, waves, strict=True):
        (tmp_path / "words" / name).parent.mkdir(parents=True)
        wavfile.write(tmp_path / "words" / name, 16000, wave)
    (tmp_path / "words" / "all.csv").write_text("Audio,text\nno/1.wav,no\nyes/1.wav,yes\n")
    pretrained.transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained("own")
    pt2kit.save(torch.export.export(Loudness(), (torch.ones(1, 50),)), "a.pt2")
    pt2("pack", "a.pt2", "--processor", "own", "-o", "a.pt2")
    printed = pt2("run", "a.pt2", "--audio", tmp_path / "words/yes/1.wav", "--json")
    assert list(printed["values"].values()) == [[-0.5]]
    sources = [
        tmp_path / "words" / "all.csv",
        [{"audio": {"bytes": (tmp_path / "words" / n).read_bytes(), "path": None}} for n in levels],
        [{"audio": {"array": wave, "sampling_rate": 16000}} for wave in waves],
    ]
    stores = [
        pt2kit.record("a.pt2", own, f"s{n}", select="output:*") for n, own in enumerate(sources)
    ]
    with pytest.warns(UserWarning, match="skipped 1 files"):
        stores.append(pt2kit.record("a.pt2", tmp_path / "words", "s", select="output:*"))
    for store in stores:
        assert [series[:].tolist() for series in store.values()] == [[0.25, -0.5]]


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"text": "a film", "label": 1}, {"text": "bad", "label": 0}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows


def test_images_in_class_folders_or_in_memory(tmp_path):
    from PIL import Image

    class Brightness(torch.nn.Module):
        def forward(self, pixel_values):
            return pixel_values.mean((1, 2, 3))

    shades = {"cat/1.png": 0, "cat/2.PNG": 51, "dog/0.png": 255}
    for name, shade in shades.items():
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 5), shade).save(tmp_path / "pets" / name)
    (tmp_path / "pets" / "cat" / "._1.png").write_text("not a picture")
    pretrained.image_processor("ViT")().save_pretrained(tmp_path / "vit")
    exported = torch.export.export(Brightness(), (torch.ones(2, 3, 224, 224),))
    options = {"select": "output:*", "processor": str(tmp_path / "vit")}
    files = pt2kit.record(exported, tmp_path / "pets", tmp_path / "a", keep="label", **options)
    assert files.columns["label"][:].tolist() == [0, 0, 1]
    images = [{"image": Image.new("L", (9, 5), shade)} for shade in shades.values()]
    paths = [tmp_path / "pets" / name for name in shades]
    sources = [
        images,
        [{"image": {"bytes": path.read_bytes(), "path": None}} for path in paths],
        [{"image": {"bytes": None, "path": str(path)}, "text": "a caption"} for path in paths],
        [{"image": path.read_bytes()} for path in paths],
    ]
    if find_spec("datasets"):
        import datasets

        datasets.Dataset.from_list(images).save_to_disk(tmp_path / "saved")
        sources.append(tmp_path / "saved")
    stores = [
        pt2kit.record(exported, s, tmp_path / str(n), **options) for n, s in enumerate(sources)
    ]
    for store in (files, *stores):
        (series,) = store.values()
        assert series[:].tolist() == pytest.approx([-1, -0.6, 1], abs=1e-5)


@pytest.mark.parametrize("how", ["full", "norm"])
def test_per_sample_gradients_are_one_eager_pass_each(how, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    exported, data = torch.export.export(model, (torch.ones(4, 3),)), torch.randn(6, 3)
    options = {"select": "weight:0.weight", "grad_of": lambda out, _: out[:, 0] ** 2}
    store = pt2kit.record(exported, data, tmp_path / "s", per_sample=how, **options)
    each = [torch.autograd.grad(model(row)[0] ** 2, model[0].weight)[0] for row in data]
    expected = torch.stack([own.norm() if how == "norm" else own for own in each])
    torch.testing.assert_close(store.gradients["weight:0.weight"][:], expected)
    with pytest.raises(InputError, match="another grad of"):
        pt2kit.record(exported, data, tmp_path / "s", **options)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_record_counts_only_where_someone_watches(is_terminal, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    exported = torch.export.export(torch.nn.Linear(3, 1), (torch.ones(2, 3),))
    pt2kit.record(exported, torch.ones(5, 3), tmp_path / "s", select="output:*")
    assert capsys.readouterr().err.endswith("Recorded 5 of 5 samples\n") == is_terminal
