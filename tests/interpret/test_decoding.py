"""Under each generation setting, the tokens are those of transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pt2kit
from pt2kit.errors import InputError
from tests import pretrained
from tests.pretrained import llama, transformers

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = [[2, 5, 6, 8, 3], [2, 11, 7], [9]]
SETTINGS = [
    {"max_length": 9},
    {"repetition_penalty": 1.8},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 1},
    {"encoder_repetition_penalty": 3.0},
    {"min_length": 8, "eos_token_id": [1, 4, 7, 10]},
    {"min_new_tokens": 4, "min_length": 12, "eos_token_id": [1, 4, 7, 10]},
    {"bad_words_ids": [[1], [7], [10, 10], [4, 9], [8, 3, 0]], "eos_token_id": 7},
    {"sequence_bias": [[[5], 3.0], [[5, 6], 9.0]]},
    {"forced_bos_token_id": 6, "forced_eos_token_id": 3, "begin_suppress_tokens": [0, 1, 4, 9]},
    {"suppress_tokens": [0, 1, 2, 10]},
    {"exponential_decay_length_penalty": [2, 1.7], "eos_token_id": 3},
    {"num_beams": 3},
    {"num_beams": 4, "eos_token_id": [4, 7], "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 2, "eos_token_id": 10, "length_penalty": 0.5, "early_stopping": "never"},
    {"num_beams": 3, "eos_token_id": 4, "length_penalty": -1.0, "min_length": 7},
    {"num_beams": 3, "repetition_penalty": 2.0, "renormalize_logits": True},
    {"num_beams": 2, "no_repeat_ngram_size": 2, "forced_bos_token_id": 6, "forced_eos_token_id": 3},
    {"do_sample": True},
    {"do_sample": True, "temperature": 2.5, "top_k": 6, "top_p": 0.8, "repetition_penalty": 1.3},
    {"do_sample": True, "temperature": 3.0, "min_p": 0.4},
    {"temperature": 0.3, "typical_p": 0.5, "made_up": 3},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}
    for name in ("llama", "t5"):
        model = getattr(pretrained, name)()
        folder = pretrained.saved(model, tmp_path_factory.mktemp(name))
        made[name] = model, pt2kit.export(folder, cache=True)
    return made


def with_config(pt2, programs, model, settings, file="generation_config.json", name="m.pt2"):
    """Saves an archive with these settings. Gives the model as transformers loads it with them."""
    path = Path(pretrained.saved(model, "source"), file)
    old = json.loads(path.read_text())
    Path("source/generation_config.json").unlink()
    path.write_text(json.dumps(old | {"_from_model_config": False} | settings))
    pt2kit.save(programs, name)
    pt2("pack", name, "--processor", "source", "-o", name)
    return type(model).from_pretrained("source")


def theirs(model, prompt, **options):
    torch.manual_seed(0)
    ids = torch.tensor([prompt])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return tuple(made[1 if model.config.is_encoder_decoder else len(prompt) :])


@pytest.mark.slow
@pytest.mark.parametrize("settings", SETTINGS, ids="-".join)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_models_own_settings_are_followed(name, settings, models, pt2):
    model, programs = models[name]
    length = {} if "max_length" in settings else {"max_new_tokens": 9}
    model = with_config(pt2, programs, model, length | settings)
    loaded = pt2kit.load_all("m.pt2")
    for prompt in PROMPTS:
        assert pt2kit.generate(loaded, prompt).ids == theirs(model, prompt)


def test_an_old_config_is_followed_and_flags_override_it(models, pt2):
    settings = {"num_beams": 3, "no_repeat_ngram_size": 2, "max_length": 14}
    model = with_config(pt2, *reversed(models["llama"]), settings, "config.json")
    with pytest.warns(UserWarning, match="stopped at the length limit, after 9"):
        written = pt2kit.generate("m.pt2", PROMPTS[0])
    assert written.ids == theirs(model, PROMPTS[0]) != theirs(llama(), PROMPTS[0], max_length=14)
    flags = ["--num-beams=1", "--no-repeat-ngram-size=0", "--repetition-penalty=1.4"]
    flags += ["--max-new-tokens=6", "--set", "suppress_tokens=[1]", "--text", "a good film"]
    options = {"repetition_penalty": 1.4, "max_new_tokens": 6, "suppress_tokens": [1]}
    found = pt2("generate", "m.pt2", *flags, "--json")["ids"]
    assert tuple(found) == theirs(llama(), PROMPTS[0], **options)


def test_a_prompts_start_picks_the_settings_of_its_task(models, pt2):
    task = {"num_beams": 3, "max_length": 8, "no_repeat_ngram_size": 1}
    tasks = {"task_specific_params": {"review": {"prefix": "a good", **task}}}
    model = with_config(pt2, *reversed(models["t5"]), tasks, "config.json")
    assert pt2kit.generate("m.pt2", "a good film").ids == theirs(model, PROMPTS[0], **task)
    other = pt2kit.generate("m.pt2", "bad", max_new_tokens=7)
    assert other.ids == theirs(model, [2, 7, 3], max_new_tokens=7)
    expected = pretrained.tokenizer().decode(theirs(model, PROMPTS[0], **task), True)
    assert pt2kit.answer("m.pt2", "a good film").text == expected


def test_an_encoders_text_is_cut_on_request(models):
    text = "a good film " * 10
    expected = pretrained.tokenizer()(text, truncation=True)["input_ids"]
    written = pt2kit.generate(models["t5"][1], text, truncate=True, max_new_tokens=1)
    assert list(written.prompt_ids) == expected


@pytest.mark.parametrize(
    "settings", [{"guidance_scale": 2.0}, {"typical_p": 0.5, "do_sample": True}]
)
def test_a_setting_that_isnt_applied_is_refused_by_name(settings, models, pt2):
    name = next(iter(settings))
    with_config(pt2, *reversed(models["llama"]), settings)
    assert f"--set {name}=null" in pt2("generate", "m.pt2", "--text", "a", status=2)
    written = pt2kit.generate("m.pt2", [9], max_new_tokens=3, temperature=0, settings={name: None})
    assert written.ids == theirs(llama(), [9], max_new_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 3}, "go with sampling"),
        ({"temperature": 1, "num_beams": 2}, "together"),
        ({"settings": {"num_beam": 2}}, "Did you mean 'num_beams'"),
    ],
)
def test_a_bad_option_is_named(options, message, models):
    with pytest.raises(InputError, match=message):
        pt2kit.generate(models["llama"][1], [9], **options)


def test_the_captures_of_a_beam_search_are_those_of_its_winner(models):
    model, program = models["llama"]
    written = pt2kit.generate(program, PROMPTS[0], max_new_tokens=6, num_beams=3, select="lm_head")
    expected = model(torch.tensor([[*PROMPTS[0], *written.ids]])).logits[0, 4:-1]
    found = torch.stack([trace.activations["lm_head"][0, -1] for trace in written.traces])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "yarn"])
def test_scaled_positions_reach_the_real_context(kind, tmp_path):
    rope = {"rope_type": kind, "rope_theta": 100.0, "original_max_position_embeddings": 8}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.5, "vocab_size": 12}
    sizes |= {"pad_token_id": 0, "eos_token_id": None, "rope_parameters": rope}
    if kind == "yarn":
        rope["factor"] = 4.0
        config = transformers.LlamaConfig(max_position_embeddings=8, **sizes)
    else:
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        lengths = {"max_position_embeddings": 32, "original_max_position_embeddings": 8}
        config = transformers.Phi3Config(**lengths, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    written = pt2kit.generate(pt2kit.export(pretrained.saved(model, tmp_path), cache=True), [5, 6])
    assert written.ended_by == "full"
    assert written.ids == theirs(model, [5, 6], max_new_tokens=31, use_cache=False)


@pytest.mark.slow
def test_a_long_sound_is_written_down_window_by_window(pt2):
    from scipy.io import wavfile

    model = pretrained.whisper(timestamps=51)
    model.generation_config.update(eos_token_id=5, max_length=20, max_initial_timestamp_index=9)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(pretrained.saved(model, "whisper"))
    programs = pt2kit.export("whisper", cache=True)
    for seconds in (1.3, 3.7):
        wave = np.sin(np.linspace(0, 150, int(16000 * seconds)) ** 2).astype(np.float32)
        wavfile.write("a.wav", 16000, wave)
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        inputs = extractor(wave, sampling_rate=16000, return_tensors="pt", **whole)
        expected = model.generate(**inputs, return_timestamps=True)[0].tolist()
        assert list(pt2kit.generate(programs, audio="a.wav").ids) == expected
    assert len(expected) > 20
    words = pretrained.tokenizer().decode([token for token in expected if token < 12], True)
    assert pt2kit.answer(programs, audio="a.wav").text == words


def test_streamed_text_waits_for_the_clean_up(models, pt2):
    words = pretrained.word_level(
        ["do", "n't", "'", "s", ".", *"abc"], clean_up_tokenization_spaces=True
    )
    words.save_pretrained("words")
    pt2kit.save(models["llama"][1], "m.pt2")
    pt2("pack", "m.pt2", "--processor", "words", "-o", "m.pt2")
    pieces, ids = [], [4, 5, 6, 7, 8]
    bias = [[[9, *ids[: n + 1]], 99.0] for n in range(5)]
    options = {"max_new_tokens": 5, "settings": {"sequence_bias": bias}, "on_text": pieces.append}
    written = pt2kit.generate("m.pt2", [9], **options)
    assert "".join(pieces) == written.text == words.decode(ids) == "don't's."
