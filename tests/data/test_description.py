from pathlib import Path

import numpy as np
import pytest
import torch

import pt2kit
from pt2kit._data.processors.describe import describe
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit.errors import InputError
from tests import pretrained
from tests.pretrained import bert, tokenizer, transformers

SAMPLE = Path(__file__).parents[1] / "samples" / "formats" / "description-1.pt2"


def test_version_1_reads_text_and_answers_in_words(pt2):
    """The sample's logits are the number of tokens, and the sum of their ids."""
    report = pt2("run", SAMPLE, "--text", "a", "--json")
    assert report["values"] == {"logits": [[3, 2 + 5 + 3]]}
    first, second = report["answers"][0]["choices"]
    assert (first["label"], second["label"]) == ("GLAD", "SAD")
    assert first["probability"] == pytest.approx(1 / (1 + np.exp(-7)))
    printed = pt2("run", SAMPLE, "--text", "a", "--top", 1)
    assert "GLAD" in printed
    assert "SAD" not in printed


def test_version_2_cuts_on_its_own_side_and_gives_plain_values():
    """The sample's one value is the sum of the ids. It keeps 4 tokens, with the special ones."""
    with pytest.warns(UserWarning, match="reads only 4 tokens"):
        said = pt2kit.answer(SAMPLE.with_name("description-2.pt2"), "a good bad film")
    assert said.scores == {"LABEL_0": 2 + 7 + 8 + 3}


@pytest.mark.slow
def test_each_program_of_an_archive_keeps_its_own_description(pt2, tmp_path):
    model = bert("TokenClassification")
    tagger = pretrained.archive(model, tmp_path)
    pt2("pack", f"a={SAMPLE}", f"b={tagger}", "--strip", "-o", "both.pt2")
    assert "GLAD" in pt2("run", "both.pt2", "--program", "a", "--text", "a")
    texts = ["good", "a very bad film"]
    report = pt2("run", "both.pt2", "--program", "b", *(f"--text={t}" for t in texts), "--json")
    expected = []
    for text in texts:
        inputs = tokenizer()(text, return_tensors="pt")
        tags = model(**inputs).logits[0].argmax(-1).tolist()
        expected += zip(inputs.tokens(), (model.config.id2label[n] for n in tags), strict=True)
    assert [(a["token"], a["choices"][0]["label"]) for a in report["answers"]] == expected


@pytest.mark.slow
def test_explain_takes_the_stored_labels(tmp_path):
    program = pt2kit.export(pretrained.saved(bert(), tmp_path))
    inputs = dict(tokenizer()("a good film", return_tensors="pt"))
    assert "GLAD" in repr(pt2kit.explain(program, (), inputs, target="glad", method="occlusion"))


@pytest.mark.parametrize("family", ["ConvNext", "ViT", "CLIP", "Detr"])
def test_an_image_is_prepared_as_by_its_own_processor(family, tmp_path):
    from PIL import Image

    own = pretrained.image_processor(family)()
    own.save_pretrained(tmp_path)
    stored = StoredProcessor(describe(str(tmp_path)))
    for shape in ((97, 340, 3), (480, 333, 3)):
        image = Image.fromarray(np.random.default_rng(1).integers(0, 256, shape, dtype=np.uint8))
        expected = own([image], return_tensors="pt")["pixel_values"]
        torch.testing.assert_close(stored.images([image])["pixel_values"], expected.numpy())


def test_a_processor_that_does_more_is_not_stored(tmp_path):
    pretrained.image_processor("MobileViT")(do_flip_channel_order=True).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="will need --processor"):
        stored = StoredProcessor(describe(str(tmp_path)))
    with pytest.raises(InputError, match=r"(?s)do_flip_channel_order.*--processor"):
        stored.images([])


@pytest.mark.parametrize("family", ["Whisper", "Wav2Vec2"])
def test_a_stereo_wav_is_prepared_as_by_its_own_extractor(family, tmp_path):
    from scipy.io import wavfile

    own = getattr(transformers, f"{family}FeatureExtractor")()
    own.save_pretrained(tmp_path)
    samples = np.random.default_rng(1).integers(-9000, 9000, (5000, 2), dtype=np.int16)
    wavfile.write(tmp_path / "a.wav", 16000, samples)
    made = StoredProcessor(describe(str(tmp_path))).sound([str(tmp_path / "a.wav")])
    expected = own([samples.mean(1) / 2**15], sampling_rate=16000, return_tensors="pt")
    name = own.model_input_names[0]
    torch.testing.assert_close(made[name], expected[name].numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"padding_side": "left", "truncation_side": "left"},
        {"clean_up_tokenization_spaces": True},
    ],
    ids="-".join,
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_tokenizers_setting_is_reproduced(settings, tmp_path):
    own = pretrained.word_level([*"abc.", "n't"], **settings)
    own.save_pretrained(tmp_path)
    stored = StoredProcessor(describe(str(tmp_path)))
    texts, pairs = ["a</s>b", "a b c . a n't b c"], ["c", "b b a c ."]
    expected = own(texts, pairs, truncation=True, max_length=7, padding=True)
    made = stored.text(texts, text_pair=pairs, most=7, keeps_side=True)
    assert {name: made[name].tolist() for name in expected} == dict(expected)
    assert stored.decoded([4, 8, 2, 7], special=False) == own.decode([4, 8, 2, 7], True)


def test_a_use_that_isnt_reproduced_is_refused_and_the_others_are_kept(tmp_path, monkeypatch):
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.BertTokenizer, "_decode", lambda *_, **__: "a", raising=False)
    with pytest.warns(UserWarning, match="decoding will need --processor"):
        stored = StoredProcessor(describe(str(tmp_path)))
    assert stored.ids("a film") == [2, 5, 8, 3]
    with pytest.raises(InputError, match=r"(?s)decoding.*BertTokenizer.*--processor"):
        stored.decoded([5])


def test_a_template_has_the_dialect_of_transformers(tmp_path):
    own = tokenizer()
    own.chat_template = (
        "{{ tools is none }}{{ documents is none }}{{ {'é': '<', 'a': 1} | tojson }}"
        "{{ messages | tojson(indent=2, ensure_ascii=True) }}{% generation %}a{% endgeneration %}"
    )
    own.save_pretrained(tmp_path)
    expected = own.apply_chat_template([{"role": "user", "content": "ü"}], tokenize=False)
    assert StoredProcessor(describe(str(tmp_path))).chat("ü") == expected


def test_a_tokenizer_whose_files_are_missing_is_not_stored(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="can't hold this tokenizer"):
        assert describe(str(tmp_path)).text is None
