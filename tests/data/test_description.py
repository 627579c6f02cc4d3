from pathlib import Path

import numpy as np
import pytest
import torch

import pt2kit
from pt2kit._data.processors.describe import describe
from pt2kit._data.processors.stored import StoredProcessor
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
        torch.testing.assert_close(stored.images([image])["pixel_values"], expected)


def test_a_processor_that_does_more_is_not_stored(tmp_path):
    pretrained.image_processor("MobileViT")(do_flip_channel_order=True).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="will need --processor"):
        assert describe(str(tmp_path)).image is None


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
    torch.testing.assert_close(made[name], expected[name], rtol=0, atol=1e-4)


def test_a_tokenizer_whose_files_are_missing_is_not_stored(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="can't hold this tokenizer"):
        assert describe(str(tmp_path)).text is None
