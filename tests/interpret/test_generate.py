from inspect import signature
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pt2kit
from pt2kit import compare_generation
from pt2kit.errors import InputError
from tests import pretrained
from tests.files import in_new_process
from tests.pretrained import llama, tokenizer, transformers

PROMPT = [2, 5, 6, 8, 3]  # "a good film"


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    return pretrained.archive(llama(), tmp_path_factory.mktemp("llama"), "--cache")


def greedy(model, prompt=PROMPT, count=8):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0]
    return tuple(ids[-count:].tolist())


@pytest.mark.slow
def test_greedy_text_is_that_of_transformers_and_is_streamed(cached, pt2):
    pieces, expected = [], greedy(llama())
    written = pt2kit.generate(cached, "a good film", max_new_tokens=8, on_text=pieces.append)
    assert len(set(expected)) > 2
    assert (written.ids, written.ended_by) == (expected, "max_new_tokens")
    assert "".join(pieces) == written.text == tokenizer().decode(expected, skip_special_tokens=True)
    printed = pt2("generate", cached, "--text", "a good film", "--max-new-tokens", 8)
    assert printed == f"{written.text}\n"


@pytest.mark.slow
def test_the_program_is_named_after_the_model(cached, pt2):
    assert "LlamaForCausalLM" in pt2("inspect", cached)


@pytest.mark.slow
def test_it_needs_no_transformers(cached):
    code = """
import sys
sys.modules["transformers"] = None
import pt2kit
print(pt2kit.generate(sys.argv[1], "a good film", max_new_tokens=8).ids)
"""
    assert in_new_process(code, cached) == str(greedy(llama()))


def test_a_chat_goes_through_the_template(cached):
    turn = [{"role": "user", "content": "bad film"}]
    expected = tokenizer().apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    written = pt2kit.generate(cached, "bad film", chat=True, max_new_tokens=1)
    assert list(written.prompt_ids) == expected


def test_a_template_runs_in_a_sandbox(cached, pt2):
    words = tokenizer()
    words.chat_template = "{{ messages.__class__.__mro__ }}"
    words.save_pretrained("odd")
    pt2("pack", cached, "--processor", "odd", "-o", "odd.pt2")
    assert "unsafe" in pt2("generate", "odd.pt2", "--text", "a", "--chat", status=2)


def test_a_stop_token_ends_it(cached, tmp_path):
    model, expected = llama(), greedy(llama())
    model.generation_config.eos_token_id = expected[2]
    written = pt2kit.generate(cached, PROMPT, processor=pretrained.saved(model, tmp_path))
    assert written.ids == expected[: expected.index(expected[2]) + 1]
    assert written.ended_by == "stop token"


def test_a_full_context_ends_it_with_a_warning(cached):
    with pytest.warns(UserWarning, match="is full"):
        written = pt2kit.generate(cached, PROMPT)
    assert (len(written.ids), written.ended_by) == (20 - len(PROMPT) + 1, "full")
    with pytest.raises(InputError, match="has 25 tokens, but the program holds 20"):
        pt2kit.generate(cached, PROMPT * 5)


def test_sampling_follows_its_seed(cached):
    def sampled(**options):
        return pt2kit.generate(cached, PROMPT, max_new_tokens=8, temperature=3, **options).ids

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2)
    assert sampled(top_k=1) == sampled(top_p=1e-6) == greedy(llama())


def test_each_steps_captures_and_patches_are_those_of_eager_hooks(cached, pt2):
    model, seen = llama(), []
    layers = model.model.layers
    layers[0].mlp.register_forward_hook(lambda *call: torch.zeros_like(call[2]))
    layers[1].mlp.register_forward_hook(lambda *call: seen.append(call[2]))
    expected = greedy(model)
    options = ["--select", "model.layers.1.mlp", "--patch", "model.layers.0.mlp=zero", "--json"]
    options += ["--text", "a good film", "--max-new-tokens", 8, "-o", "steps.safetensors"]
    assert tuple(pt2("generate", cached, *options)["ids"]) == expected != greedy(llama())
    saved = load_file("steps.safetensors")
    steps = [saved[f"{n}/model.layers.1.mlp"] for n in range(8)]
    torch.testing.assert_close(steps, seen, rtol=1e-4, atol=1e-4)


def test_a_function_steers_from_the_command_line(cached, pt2):
    model = llama()
    model.model.layers[0].register_forward_hook(lambda *call: call[2] + 30)
    Path("steer.py").write_text("def push(hidden):\n    return hidden + 30\n")
    options = ["--patch", "model.layers.0=steer.py:push", "--max-new-tokens", 8, "--json"]
    found = pt2("generate", cached, "--text", "a good film", *options)["ids"]
    assert tuple(found) == greedy(model) != greedy(llama())


def test_stock_torch_loads_it(cached):
    program = torch.export.load(cached)
    inputs = program.example_inputs[1]
    expected = pt2kit.run(pt2kit.load(cached), (), inputs)["logits"]
    torch.testing.assert_close(program.module()(**inputs)["logits"], expected)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return pretrained.archive(pretrained.t5(), tmp_path_factory.mktemp("t5"), "--cache")


@pytest.mark.slow
def test_an_encoder_and_decoder(translator):
    model, layer = pretrained.t5(), "decoder.block.0"
    seen = pretrained.hooked(model, layer)
    written = pt2kit.generate(translator, "a good film", max_new_tokens=8, select=layer)
    assert written.ids == greedy(model)
    steps = [trace.activations[layer] for trace in written.traces]
    torch.testing.assert_close(steps, seen, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"forced_decoder_ids": [[1, None], [2, 4]]}, {"language": "german"}]
)
def test_speech_is_written_down(settings, pt2):
    from scipy.io import wavfile

    model, layer = pretrained.whisper(), "model.decoder.layers.0.fc2"
    vars(model.generation_config).update(settings)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(pretrained.saved(model, "whisper"))
    pt2("export", "whisper", "--cache", "-o", "whisper.pt2")
    wave = torch.linspace(0, 70, 9000).square().sin().numpy()
    wavfile.write("a.wav", 16000, wave)
    seen = pretrained.hooked(model, layer)
    inputs = extractor(wave, sampling_rate=16000, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=6)[0].tolist()
    written = pt2kit.generate("whisper.pt2", audio="a.wav", max_new_tokens=6, select=layer)
    assert list(written.ids) == expected
    steps = [trace.activations[layer][0, -1] for trace in written.traces]
    torch.testing.assert_close(steps, [own[0, -1] for own in seen[-6:]], rtol=1e-3, atol=1e-3)
    assert pt2("compare", "whisper.pt2", "whisper.pt2", "--generate=3", "--audio=a.wav", "--json")[
        "ok"
    ]


def test_run_gives_the_next_tokens_of_a_decoder_with_a_cache(cached, pt2):
    (found,) = pt2("run", cached, "--text", "a good film", "--top", 3, "--json")["answers"]
    chances, ids = llama()(torch.tensor([PROMPT])).logits[0, -1].softmax(0).topk(3)
    assert (found["position"], [each["index"] for each in found["choices"]]) == (4, ids.tolist())
    assert [c["probability"] for c in found["choices"]] == pytest.approx(chances.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_cache_from_python_and_a_trace_for_each_step(tmp_path):
    pretrained.saved(llama(), tmp_path / "llama")
    program = pt2kit.export(tmp_path / "llama", cache=True)
    written = pt2kit.generate(program, PROMPT, max_new_tokens=8, select="lm_head")
    chosen = tuple(int(trace.activations["lm_head"][0, -1].argmax()) for trace in written.traces)
    assert written.ids == chosen == greedy(llama())


def test_a_file_with_no_cache_says_that_it_is_slow():
    inputs = {"input_ids": torch.ones(1, 14, dtype=torch.int64), "use_cache": False}
    exported = torch.export.export(llama(), (), inputs)
    with pytest.warns(UserWarning, match="no cache"):
        assert pt2kit.generate(exported, PROMPT, max_new_tokens=8).ids == greedy(llama())


def static(model):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 12},
    )
    inputs = {"input_ids": torch.tensor([[1]]), "cache_position": torch.tensor([0])}
    with torch.no_grad():
        return torch.export.export(TorchExportableModuleWithStaticCache(model), (), inputs)


@pytest.mark.filterwarnings("ignore")
def test_a_static_cache_from_transformers():
    written = pt2kit.generate(static(llama()), PROMPT)
    assert (written.ids, written.ended_by) == (greedy(llama()), "full")


def test_other_models_are_refused(convnet_file, pt2):
    with pytest.raises(InputError, match="no language model"):
        pt2kit.generate(convnet_file, [1])
    pretrained.saved(pretrained.bert(), "bert")
    assert "Leave out --cache" in pt2("export", "bert", "--cache", "-o", "x.pt2", status=2)


@pytest.mark.parametrize("is_eager", [False, True])
def test_texts_that_part_within_tolerance_do_not_agree(is_eager, cached):
    model, expected = llama(), greedy(llama())
    step = next(n for n in range(1, 8) if expected[n] not in expected[:n])
    rival = next(token for token in range(4, 12) if token not in expected)
    table = model.lm_head.weight.data
    table[rival] = table[expected[step]] * 1.001  # It now wins by a hair wherever that one did.
    assert greedy(model)[: step + 1] == (*expected[:step], rival)
    candidate = model if is_eager else pt2kit.with_weights(cached, {"lm_head.weight": table})
    result = compare_generation(cached, candidate, PROMPT, max_new_tokens=8, atol=1e3)
    assert (result.ok, result.step, result.culprit) == (False, step, None)
    written = repr(tokenizer().decode([rival]))
    assert ("top class" if is_eager else f"and the candidate {written}") in result.verdict


def test_a_generation_covers_the_sizes_that_it_ran_at(cached):
    result = compare_generation(cached, cached, PROMPT, max_new_tokens=3)
    assert (result.ok, result.uncovered) == (True, ())
    assert "Not covered" not in result.verdict


def spoilt():
    """A model with one generated token's embedding wrong, and the first step that reads that."""
    model = llama()
    step, token = next((n, t) for n, t in enumerate(greedy(model), 1) if t not in PROMPT)
    model.model.embed_tokens.weight.data[token] += 1
    return model, step


@pytest.mark.filterwarnings("ignore")
def test_compare_follows_a_static_cache():
    model, step = spoilt()
    right = static(llama())
    result = compare_generation(right, static(model), PROMPT, max_new_tokens=8)
    assert (result.ok, result.step, result.culprit) == (False, step, "model.model.embed_tokens")
    assert compare_generation(right, right, PROMPT, max_new_tokens=8).ok


def test_compare_takes_the_eager_model_as_a_side(cached):
    model, step = spoilt()
    result = compare_generation(model, cached, PROMPT, max_new_tokens=8)
    assert (result.ok, result.step, result.culprit) == (False, step, "model.embed_tokens")
    assert compare_generation(llama(), cached, PROMPT, max_new_tokens=8).ok


@pytest.mark.slow
@pytest.mark.parametrize(("half", "step"), [("encoder", None), ("decoder", 0)])
def test_compare_finds_a_fault_in_an_encoder_or_its_decoder(half, step, translator):
    model, layer = pretrained.t5(), f"{half}.block.0.layer.0.SelfAttention.o"
    assert compare_generation(model, translator, "a good film", max_new_tokens=3).ok
    model.get_submodule(layer).weight.data *= 2
    result = compare_generation(model, translator, "a good film", max_new_tokens=3)
    assert (result.ok, result.step, result.culprit) == (False, step, layer)


def test_compare_names_the_step_and_module_at_which_two_sides_part(cached, pt2):
    model, step = spoilt()
    name, table = "model.embed_tokens.weight", model.model.embed_tokens.weight.data
    pt2kit.save(pt2kit.with_weights(cached, {name: table}), "bad.pt2")
    options = ["--generate", 8, "--text", "a good film"]
    printed = " ".join(pt2("compare", cached, "bad.pt2", *options, status=1).split())
    assert f"step {step} of generation" in printed
    assert "model.embed_tokens" in printed
    assert "8 steps" in pt2("compare", cached, cached, *options, "--json")["inputs"]


@pytest.fixture
def registered_cache():
    """Other tests need the class to be unknown to torch."""
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    register_dynamic_cache_export_support()
    yield
    torch.utils._pytree._deregister_pytree_node(transformers.DynamicCache)
    torch.fx._pytree._deregister_pytree_flatten_spec(transformers.DynamicCache)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_dynamic_cache_from_transformers(registered_cache):
    model, cache = llama(), transformers.DynamicCache()
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    free = torch.export.Dim.DYNAMIC
    with torch.no_grad():
        model(torch.tensor([PROMPT]), **{keyword: cache})
        inputs = {"input_ids": torch.tensor([[1, 2, 3]]), keyword: cache}
        sizes = torch.export.ShapesCollection()
        sizes[inputs["input_ids"]] = {1: free}
        for layer in cache.layers:
            sizes[layer.keys] = sizes[layer.values] = {2: free}
        exported = torch.export.export(model, (), inputs, dynamic_shapes=sizes)
    assert pt2kit.generate(exported, PROMPT, max_new_tokens=8).ids == greedy(llama())


@pytest.mark.slow
def test_a_cache_s_keys_and_values_are_tried_at_one_length(translator):
    decoder = pt2kit.load(translator, name="model")
    result = pt2kit.compare(decoder, pt2kit.decompose(decoder))
    assert result.ok, result
    assert len(result.sizes["encoder_states:1"]) > 1


def test_a_cache_has_one_length_and_shows_as_one_group(cached, pt2):
    program = pt2kit.load(cached)
    assert len({str(port.spec.shape[2]) for port in program.inputs[1:]}) == 1
    for verb, cache in (("inspect", "past"), ("run", "present"), ("shapes", "past")):
        printed = pt2(verb, cached)
        assert f"{cache}_* (4 tensors)" in printed and "keys_1" not in printed
    compared = pt2kit.compare(program, program, (), pt2kit.prepare(program, "a film"))
    assert "output:present_* (worst of 4" in repr(compared)
