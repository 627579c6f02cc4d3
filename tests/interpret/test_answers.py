"""`answer` gives what the model's own library does."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pt2kit
from pt2kit.errors import InputError
from tests import pretrained
from tests.files import program_of
from tests.pretrained import bert, tokenizer, transformers

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["a good film", "bad", "a very , very long film"]
LONG = "a good film , very bad " * 8


def exported(model, folder):
    return pt2kit.export(pretrained.saved(model, folder))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return pretrained.archive(bert(), tmp_path_factory.mktemp("classifier"))


def test_pairs_get_the_pipelines_scores(classifier, pt2):
    pipeline = transformers.pipeline("text-classification", bert(), tokenizer=tokenizer())
    said = pt2kit.answer(classifier, text=TEXTS, text_pair=TEXTS[::-1])
    for own, text, pair in zip(said, TEXTS, TEXTS[::-1], strict=True):
        expected = pipeline({"text": text, "text_pair": pair}, top_k=None)
        assert list(own.scores) == [each["label"] for each in expected]
        assert list(own.scores.values()) == pytest.approx([e["score"] for e in expected], abs=1e-5)
        assert (own.text, own.embedding, own.entities) == (None, None, None)
    report = pt2("run", classifier, "--text", TEXTS[0], "--text-pair", TEXTS[2], "--json")
    assert report["rows"][0]["scores"] == pytest.approx(said[0].scores, abs=1e-5)
    with pytest.raises(InputError, match="3 answers"):
        _ = said.scores
    with pytest.raises(InputError, match="3 of text, but 1 of text_pair"):
        pt2kit.answer(classifier, text=TEXTS, text_pair="a")


@pytest.mark.parametrize("is_named", [False, True])
def test_prepared_inputs_are_the_tokenizers_and_are_cut_on_request(is_named, classifier, pt2):
    processor = str(Path(classifier).with_name("source")) if is_named else None
    given = {"text": [LONG, "a"], "text_pair": ["bad", "film"]}
    expected = tokenizer()(**given, truncation=True, padding=True, return_tensors="pt")
    found = pt2kit.prepare(classifier, **given, truncate=True, processor=processor)
    torch.testing.assert_close(found, dict(expected))
    assert "--truncate" in pt2("run", classifier, "--text", LONG, status=2)
    assert "GLAD" in pt2("run", classifier, "--text", LONG, "--truncate")


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_a_lone_score_has_the_activation_that_the_model_names(activation, classifier, pt2):
    class First(nn.Module):
        def forward(self, input_ids):
            return input_ids[:, :1] * 1.5

    named = {"sbert_ce_default_activation_function": activation} if activation else {}
    kind = ["BertForSequenceClassification"]
    pretrained.saved(transformers.BertConfig(num_labels=1, architectures=kind, **named), "one")
    program = program_of(First(), (torch.ones(1, 3, dtype=torch.int64),))
    expected = 3 if activation else 1 / (1 + np.exp(-3))
    assert pt2kit.answer(program, "a", processor="one").scores == {
        "LABEL_0": pytest.approx(expected)
    }


@pytest.mark.slow
def test_a_span_is_found_in_a_context_of_any_length(tmp_path, pt2):
    model = bert("QuestionAnswering")
    program = exported(model, tmp_path / "source")
    question, context = "a film", "very good , long bad film a"
    output = model(**tokenizer()(question, context, return_tensors="pt"))
    starts, ends = (side[0, [*range(4, 11), 0]].softmax(0).tolist() for side in output.values())
    score, a, b = max((starts[a] * ends[b], a, b) for a in range(7) for b in range(a, 7))
    said = pt2kit.answer(program, question, text_pair=context)
    assert said.text == " ".join(context.split()[a : b + 1]) == context[said[0].start : said[0].end]
    assert said[0].score == pytest.approx(score, abs=1e-5)
    assert repr(said.text) in repr(said)
    with pytest.raises(InputError, match="--text-pair"):
        pt2kit.answer(program, question)

    class Finder(nn.Module):
        """The answer runs from `good` to `bad`."""

        def forward(self, input_ids):
            return (input_ids == 6) * 9.0, (input_ids == 7) * 9.0

    finder = program_of(Finder(), (torch.ones(1, 24, dtype=torch.int64),))
    for before in (0, 17, 60):
        context = "very " * before + "good long bad" + " film" * 30
        (said,) = pt2kit.answer(finder, "a", text_pair=context, processor=str(tmp_path / "source"))
        assert (said.text, said.start) == ("good long bad", 5 * before)


@pytest.mark.slow
def test_entities_are_the_pipelines(tmp_path):
    vocabulary = [*pretrained.WORDS[:9], "##s", "##ly", ","]
    words = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)})
    model = bert("TokenClassification", ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])
    for part in (model, words):
        part.save_pretrained(tmp_path)
    tagger = transformers.pipeline("ner", model, tokenizer=words, aggregation_strategy="first")
    texts = ["Goodly films, a  badly bads film", "a odd good good bad , films", "filmsly"]
    said = pt2kit.answer(pt2kit.export(tmp_path), texts)
    for text, own in zip(texts, said, strict=True):
        expected = [(e["entity_group"], e["start"], e["end"]) for e in tagger(text)]
        assert [(e.label, e.start, e.end) for e in own.entities] == expected
        assert [e.text for e in own.entities] == [text[start:end] for _, start, end in expected]
        assert [e.score for e in own.entities] == pytest.approx(
            [e["score"] for e in tagger(text)], 1e-4
        )
    assert len(said[0].entities) > 1
    assert repr(said[0].entities[0].text) in repr(said)


def sentence_model(folder, modes):
    """In the layout of the library's older releases, which most models on the hub have."""
    from safetensors.torch import save_file

    pretrained.saved(bert().bert, folder)
    steps = {"Transformer": "", "Pooling": "pool", "Dense": "dense", "Normalize": "norm"}
    flags = {f"pooling_mode_{mode}": True for mode in modes}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(steps.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 12},
        "config_sentence_transformers.json": {
            "prompts": {"q": "long "},
            "default_prompt_name": "q",
        },
        "pool/config.json": {"word_embedding_dimension": 8, **flags},
        "dense/config.json": {"in_features": 8 * len(modes), "out_features": 5},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    linear = nn.Linear(8 * len(modes), 5).state_dict(prefix="linear.")
    save_file(linear, folder / "dense/model.safetensors")
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("is_saved_anew", [False, True])
def test_a_sentence_embedding_is_an_output(is_saved_anew, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modes = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    folder = sentence_model(tmp_path, modes.split())
    model = library.SentenceTransformer(folder, device="cpu")
    if is_saved_anew:
        model.save(folder := str(tmp_path / "new"))
    program, texts = pt2kit.export(folder), [*TEXTS, LONG]
    with pytest.warns(UserWarning, match="reads only 12 tokens"):
        found = [said.embedding for said in pt2kit.answer(program, texts)]
    np.testing.assert_allclose(found, model.encode(texts), atol=1e-5)
    output = pt2kit.run(program, (), pt2kit.prepare(program, texts))
    np.testing.assert_array_equal(output["sentence_embedding"], found)


def test_an_unknown_step_of_a_sentence_model_is_refused(tmp_path):
    path = Path(sentence_model(tmp_path, ["mean_tokens"]), "modules.json")
    path.write_text(path.read_text().replace("Normalize", "LSTM"))
    with pytest.raises(InputError, match=r"(?s)LSTM.*--task feature-extraction"):
        pt2kit.export(tmp_path)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)])
def test_a_stock_export_answers(last, pt2):
    from PIL import Image

    kind = ["ViTForImageClassification"]
    transformers.ViTConfig(architectures=kind, id2label={0: "cat", 1: "dog"}).save_pretrained("hub")
    processor = pretrained.image_processor("ViT")(size={"height": 4, "width": 4})
    processor.save_pretrained("hub")
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2), last)
    pt2kit.save(program_of(model, (torch.zeros(1, 3, 4, 4),)), "m.pt2")
    pt2("pack", "m.pt2", "--processor", "hub", "-o", "m.pt2")
    image = Image.linear_gradient("L").convert("RGB")
    pixels = processor([image], return_tensors="pt")["pixel_values"]
    cat, dog = model[:2](pixels)[0].softmax(0).tolist()
    assert pt2kit.answer("m.pt2", image=image).scores == pytest.approx(
        {"cat": cat, "dog": dog}, 1e-4
    )
    torch.testing.assert_close(
        pt2kit.run("m.pt2", (), pt2kit.prepare("m.pt2", image=image)), model(pixels)
    )


def test_a_stock_export_takes_a_text_and_its_mask_under_other_names(classifier):
    class Stock(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = bert()

        def forward(self, x, keep):
            return self.model(x, keep).logits

    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt")
    args = (inputs["input_ids"], inputs["attention_mask"])
    source = str(Path(classifier).with_name("source"))
    said = pt2kit.answer(program_of(Stock(), args), TEXTS, processor=source)
    expected = bert()(**inputs).logits.softmax(1)[:, 1].tolist()
    assert [each.scores["GLAD"] for each in said] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["SequenceClassification", "CTC"])
def test_sounds_of_two_lengths_get_the_answers_that_each_gets_alone(head, pt2):
    from scipy.io import wavfile

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 6}
    convolutions = {"conv_dim": [4], "conv_stride": [40], "conv_kernel": [60]}
    convolutions |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        num_hidden_layers=1,
        feat_extract_norm="layer",
        initializer_range=0.5,
        **sizes,
        **convolutions,
    )
    model = getattr(transformers, f"Wav2Vec2For{head}")(config).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    for part in (model, extractor):
        part.save_pretrained("m")
    if head == "CTC":
        Path("vocab.json").write_text(
            json.dumps(dict(zip(["<pad>", *"|ABCD"], range(6), strict=True)))
        )
        letters = transformers.Wav2Vec2CTCTokenizer("vocab.json")
        letters.save_pretrained("m")
    waves = [np.random.default_rng(n).normal(0.1, 0.2, n).astype(np.float32) for n in (4000, 2500)]
    for number, wave in enumerate(waves):
        wavfile.write(f"{number}.wav", 16000, wave)
    program = pt2kit.export("m")
    for wave, said in zip(waves, pt2kit.answer(program, audio=["0.wav", "1.wav"]), strict=True):
        logits = model(**extractor(wave, sampling_rate=16000, return_tensors="pt")).logits[0]
        if head == "CTC":
            assert said.text == letters.decode(logits.argmax(-1))
        else:
            assert said.scores["LABEL_1"] == pytest.approx(logits.softmax(0)[1].item(), abs=1e-4)


def test_running_one_program_of_several_is_said(classifier, pt2):
    from click.testing import CliRunner

    from pt2kit import _cli

    pt2("pack", f"model={classifier}", f"other={classifier}", "-o", "two.pt2")
    with pytest.warns(UserWarning, match="only the program 'model', and not 'other'"):
        pt2kit.run("two.pt2")
    for options, is_said in (([], True), (["--text=a"], True), (["--program=model"], False)):
        result = CliRunner().invoke(_cli.pt2, ["run", "two.pt2", *options])
        assert (result.exit_code, "not 'other'" in result.stderr) == (0, is_said)
