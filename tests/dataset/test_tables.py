"""Data as people keep it, uneven texts, and each row's own gradient of a weight."""

from pathlib import Path

import pytest
import torch

import pt2kit
from pt2kit._dataset.files import open_dataset
from pt2kit._dataset.reducer import Reducer
from pt2kit.errors import InputError
from tests import pretrained
from tests.pretrained import bert, tokenizer

TEXTS = [" ".join(["a good , bad film".split()[n % 5]] * (1 + n * 7 % 11)) for n in range(40)]
CSV = "label,sentence\n" + "".join(f'{n % 2},"{text}"\n' for n, text in enumerate(TEXTS))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return pretrained.archive(bert(), tmp_path_factory.mktemp("bert"))


def alone(model, text, **options):
    return model(**tokenizer()(text, return_tensors="pt", **options), output_hidden_states=True)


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


def test_a_long_text_is_cut_only_if_asked(classifier, tmp_path):
    path, text = tmp_path / "a.txt", "very long " * 30
    path.write_text(f"a film\n\n{text}\n")
    with pytest.raises(InputError, match="sample 1 is bad"):
        pt2kit.record(classifier, path, tmp_path / "whole", select="classifier")
    store = pt2kit.record(classifier, path, tmp_path / "cut", select="classifier", truncate=True)
    expected = alone(bert(), text, truncation=True).logits[0]
    torch.testing.assert_close(store["classifier"][1], expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_csv_reads_the_same_however_it_was_saved(encoding, end, tmp_path):
    lines = ["text,code,score", '"Ça, ""va""",007,1', "", "2024,12,0.5", ",,", ""]
    (tmp_path / "a.csv").write_bytes(end.join(lines).encode(encoding))
    assert open_dataset(tmp_path / "a.csv") == [
        {"text": 'Ça, "va"', "code": "007", "score": 1.0},
        {"text": "2024", "code": "12", "score": 0.5},
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"text;label\na;1\n", "separated by ';'"),
        (b"text,label\na, b,1\n", "line 2 .* has 3 cells"),
        (b"text,text\na,b\n", "two columns"),
        (b'text\n"a\nb\n', "unexpected end"),
        (b"text\ncaf\xe9\n", "line 2 .* isn't UTF-8"),
    ],
)
def test_a_faulty_csv_is_refused_with_its_cause(data, cause, tmp_path):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        open_dataset(tmp_path / "a.csv")


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"text": "a film", "label": 1}, {"text": "bad", "label": 0}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert open_dataset(tmp_path / "a.parquet") == rows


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
    pretrained.transformers.ViTImageProcessorPil().save_pretrained(tmp_path / "vit")
    exported = torch.export.export(Brightness(), (torch.ones(2, 3, 224, 224),))
    options = {"select": "output:*", "processor": str(tmp_path / "vit")}
    files = pt2kit.record(exported, tmp_path / "pets", tmp_path / "a", keep="label", **options)
    assert files.columns["label"][:].tolist() == [0, 0, 1]
    images = [{"image": Image.new("L", (9, 5), shade)} for shade in shades.values()]
    for store in (files, pt2kit.record(exported, images, tmp_path / "b", **options)):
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
