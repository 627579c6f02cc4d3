"""From the file alone, six models give their own library's results, on 20 inputs each."""

import difflib
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import pt2kit
from tests.pretrained import transformers

pytestmark = [
    pytest.mark.download,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(bool(os.environ.get("PT2KIT_MODELS")), reason="other models were picked"),
]

# Each has a question, and a passage that answers it.
FACTS = [
    ("How many people live in Berlin?", "Berlin had 3,520,031 registered inhabitants in 2016."),
    ("Who wrote the letter?", "The letter was written by Wolfgang Schneiderhan in Düsseldorf."),
    ("Where is the office?", "Siemens AG opened an office in São Paulo, Brazil, last spring."),
    ("When did it sail?", "Captain O'Malley's ship sailed from Cork on 14 March 1872."),
    ("What does she play?", "Yo-Yo Ma's student Anne-Marie plays the cello in New York City."),
    ("WHO WON?", "FC BARCELONA BEAT REAL MADRID 3-1 AT THE CAMP NOU."),
    ("what is the capital", "canberra, not sydney, is the capital of australia"),
    ("What did it cost?", "Microsoft paid $7.5 billion for GitHub, said Satya Nadella."),
    ("Which city?", "  Tokyo (東京) is the city   where Haruki Murakami\nran a jazz bar. "),
    ("Why was it late?", "The Eurostar from Paris was late because of a broken signal."),
    ("What is the symbol?", "In BERT, the symbol [SEP] parts two texts, as Jacob Devlin explains."),
    ("How tall is it?", "Mount Kilimanjaro in Tanzania is 5,895 metres tall 🙂."),
    ("Who isn't coming?", "Dr. Nguyen isn't coming, but the United Nations will send Kofi."),
    ("What colour?", "Red."),
    ("Where can I write?", "Write to the Royal Society at 6 Carlton House Terrace, London."),
    ("What do bees make?", "Bees make honey from nectar, and they store it in wax combs."),
    ("Who found radium?", "Marie Skłodowska-Curie and Pierre Curie found radium in 1898."),
    ("What is the formula?", "Water has the formula H2O, as Henry Cavendish's work showed."),
    ("Is it raining?", "The European Central Bank left its rates unchanged on Thursday."),
]
PASSAGES = [passage for _, passage in FACTS]
PAIRS = [*FACTS, ("Who plays the cello?", " ".join(PASSAGES))]
TEXTS = [passage for _, passage in PAIRS]
OVERLONG = " ".join(PASSAGES[:-3] * 3 + PASSAGES[-3:])


@pytest.fixture
def archive(tmp_path):
    """Exports a model, or takes it from the folder PT2KIT_ARCHIVES if it is there already."""

    def path_of(name, **options):
        path = Path(os.environ.get("PT2KIT_ARCHIVES", tmp_path), f"{name.split('/')[1]}.pt2")
        if not path.exists():
            pt2kit.save(pt2kit.export(f"hf:{name}", **options), path)
        return pt2kit.load_all(path)

    return path_of


def test_a_reranker_scores_pairs(archive):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [*PAIRS, ("Who found radium?", OVERLONG)]
    expected = pytest.importorskip("sentence_transformers").CrossEncoder(name).predict(pairs)
    questions, passages = zip(*pairs, strict=True)
    said = pt2kit.answer(archive(name), text=questions, text_pair=passages)
    found = [each.scores["LABEL_0"] for each in said]
    print("largest difference", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_question_is_answered_by_its_span(archive):
    """Transformers 5 has no such pipeline, so the span is searched for in its model's scores."""
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    tokenizer, programs = transformers.AutoTokenizer.from_pretrained(name), archive(name)
    for question, passage in PAIRS:
        inputs = tokenizer(question, passage, return_tensors="pt")
        with torch.no_grad():
            starts, ends = (scores[0].tolist() for scores in model(**inputs).values())
        places = [n for n, text in enumerate(inputs.sequence_ids()) if text == 1]
        _, first, last = max((starts[a] + ends[b], a, b) for a in places for b in places if a <= b)
        start = inputs.word_to_chars(inputs.token_to_word(first), sequence_index=1).start
        end = inputs.word_to_chars(inputs.token_to_word(last), sequence_index=1).end
        (said,) = pt2kit.answer(programs, text=question, text_pair=passage)
        assert (said.text, said.start, said.end) == (passage[start:end], start, end)
    (said,) = pt2kit.answer(programs, text="What is the formula of water?", text_pair=OVERLONG)
    assert said.text == OVERLONG[said.start : said.end] == "H2O"


def test_a_sentence_is_embedded(archive):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, OVERLONG, ""]
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(texts)
    programs = archive(name)
    found = [said.embedding for said in pt2kit.answer(programs, text=texts)]
    print("largest difference", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(pt2kit.answer(programs, texts[0]).embedding, expected[0], atol=1e-5)


def test_entities_are_whole(archive):
    name = "dslim/bert-base-NER"
    tagger = transformers.pipeline("token-classification", name, aggregation_strategy="first")
    for text, said in zip(TEXTS, pt2kit.answer(archive(name), text=TEXTS), strict=True):
        expected = tagger(text)
        places = [(each["entity_group"], each["start"], each["end"]) for each in expected]
        assert [(each.label, each.start, each.end) for each in said.entities] == places
        scores = [each["score"] for each in expected]
        assert [each.score for each in said.entities] == pytest.approx(scores, abs=1e-4)


def test_t5_searches_with_the_beams_of_each_task(archive):
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer, programs = (
        transformers.AutoTokenizer.from_pretrained(name),
        archive(name, cache=True),
    )
    tasks = list(model.config.task_specific_params.values())
    for number, text in enumerate(TEXTS):
        settings = dict(tasks[number % len(tasks)])
        prompt = settings.pop("prefix") + text
        expected = model.generate(**tokenizer(prompt, return_tensors="pt"), **settings)[0]
        written = pt2kit.generate(programs, prompt)
        assert list(written.ids) == expected[1:].tolist()
        assert written.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_seventy_seconds_of_speech_are_written_down(archive, tmp_path):
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    name, path = "openai/whisper-tiny", tmp_path / "speech.wav"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    processor, programs = (
        transformers.AutoProcessor.from_pretrained(name),
        archive(name, cache=True),
    )
    for number in range(20):
        text = " ".join(np.random.default_rng(number).permutation(PASSAGES * 2))
        voice = ["-v", ("en-us", "en-gb", "en-us+f3")[number % 3], "-s", str(130 + 3 * number)]
        subprocess.run(["espeak-ng", *voice, "-w", path, text], check=True)
        rate, samples = wavfile.read(path)
        assert len(samples) >= 70 * rate
        wavfile.write(path, rate, samples := samples[: 70 * rate])
        wave = resample_poly(samples / 2**15, 16000, rate)
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        inputs = processor(wave, sampling_rate=16000, return_tensors="pt", **whole)
        ids = model.generate(**inputs, return_timestamps=True)[0]
        expected = processor.decode(ids, skip_special_tokens=True).split()
        found = pt2kit.answer(programs, audio=path).text.split()
        print(len(expected), "words, the same:", found == expected)
        assert difflib.SequenceMatcher(None, found, expected, autojunk=False).ratio() >= 0.95
