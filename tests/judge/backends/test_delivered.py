"""A delivered file answers and generates as its model does, however its runtime loads it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pt2kit
from pt2kit import errors
from tests import pretrained
from tests.files import in_new_process
from tests.judge.backends.setups import exported, need

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests/samples/formats/artefact-1.onnx"
RUNTIMES = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte"}
transformers = pretrained.transformers


def delivered(source, backend, folder):
    path = Path(folder, "model" + RUNTIMES[backend])
    report = pt2kit.lower(source, need(backend), out=path, search_time=0)
    assert report.ok, report
    return path, report


def with_metadata(path, change):
    """A copy of the sample in which `change` has edited the entries, as parsed JSON."""
    import onnx

    model = onnx.load(SAMPLE)
    entries = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    change(entries)
    onnx.helper.set_model_props(model, {key: json.dumps(own) for key, own in entries.items()})
    onnx.save(model, path)
    return path


class TestTheStoredSample:
    """It is `pretrained.bert()`, lowered by the first release that wrote a signature."""

    @pytest.fixture(autouse=True)
    def _runtime(self):
        need("onnxruntime")

    def test_it_answers_as_the_model_does(self):
        texts = ["a good film", "bad"]
        inputs = pretrained.tokenizer()(texts, padding=True, return_tensors="pt")
        expected = pretrained.bert()(**inputs).logits
        said = pt2kit.answer(SAMPLE, texts)
        scores = [[row.scores["SAD"], row.scores["GLAD"]] for row in said]
        np.testing.assert_allclose(scores, expected.softmax(1).detach(), atol=1e-5)
        torch.testing.assert_close(pt2kit.run(SAMPLE, (), dict(inputs))["logits"], expected)
        assert type(pt2kit.run(SAMPLE, pt2kit.prepare(SAMPLE, texts))["logits"]) is np.ndarray

    def test_the_command_imports_no_torch_and_stops_usage_reports(self, tmp_path):
        np.savez(tmp_path / "in.npz", **pt2kit.prepare(SAMPLE, "a good film"))
        code = """if True:
            import os, sys
            os.environ.pop("ORT_DISABLE_TELEMETRY", None)
            from pt2kit._cli import pt2
            for given in (["--text", "a good film"], ["--input", "in.npz", "-o", "o.safetensors"]):
                try:
                    pt2(["run", sys.argv[1], *given])
                except SystemExit as done:
                    assert not done.code
            import pt2kit._api.generate
            heavy = {"torch", "ml_dtypes", "onnx", "transformers"} & set(sys.modules)
            print(heavy, os.environ["ORT_DISABLE_TELEMETRY"])
        """
        printed = in_new_process(code, SAMPLE, cwd=tmp_path)
        assert printed.count("GLAD") == 2 and printed.endswith("set() 1")

    def test_inputs_that_the_archive_refuses_are_refused(self, pt2):
        ids = np.ones((1, 25), np.int64)
        with pytest.raises(errors.InputError, match="at most 24"):
            pt2kit.run(SAMPLE, (ids, ids, ids))
        with pytest.raises(errors.InputError, match=r"must be int64.*but is float64"):
            pt2kit.run(SAMPLE, (ids * 1.0, ids, ids))
        assert "needs the program's graph" in pt2("run", SAMPLE, "--profile", status=2)

    @pytest.mark.parametrize(
        ("entry", "fields", "message"),
        [
            ("signature", {"version": 2}, "Upgrade pt2kit"),
            ("signature", {"guards": ["__import__('os').getcwd()"]}, "refused the expression"),
            ("signature", {"inputs": []}, "don't fit"),
            ("signature", {"outputs": 3}, "can't be read"),
            ("signature", {"masks": [{"name": "x", "polarity": "keeps"}]}, "no input"),
            ("signature", {"others": ["../model"]}, r"m\.\.\.%2Fmodel\.onnx' doesn't exist"),
            ("description", {"image": {"size": [10**6, 1]}}, "limit"),
        ],
    )
    def test_its_metadata_is_untrusted(self, entry, fields, message, tmp_path):
        path = with_metadata(tmp_path / "m.onnx", lambda own: own[f"pt2kit_{entry}"].update(fields))
        with pytest.raises(pt2kit.Error, match=message):
            pt2kit.answer(path, "a film")

    def test_a_file_with_no_metadata_runs_and_a_changed_file_is_loaded_again(self, tmp_path):
        path = Path(shutil.copy(SAMPLE, tmp_path / "m.onnx"))
        inputs = pt2kit.prepare(path, "a film")
        expected = pt2kit.run(path, inputs)["logits"]
        with_metadata(path, dict.clear)
        assert np.array_equal(pt2kit.run(path, inputs)["logits"], expected)
        with pytest.raises(errors.InputError, match="need a processor"):
            pt2kit.answer(path, "a film")
        path.write_bytes(b"no model")
        with pytest.raises(errors.InputError, match="can't load"):
            pt2kit.run(path, inputs)


@pytest.mark.slow
def test_the_docs_call_each_file_with_its_runtime_alone(tmp_path):
    archive = pretrained.archive(pretrained.bert(), tmp_path)
    expected = pt2kit.answer(archive, "a good film").scores
    for backend in RUNTIMES:
        path, _ = delivered(archive, backend, tmp_path)
        assert pt2kit.answer(path, "a good film").scores == pytest.approx(expected, abs=1e-5)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/artefacts.md").read_text(), re.DOTALL)
    assert in_new_process("".join(blocks), cwd=tmp_path).split() == [next(iter(expected))] * 3


@pytest.mark.slow
def test_a_signal_is_handled_after_openvino_files_are_unloaded(tmp_path):
    path, _ = delivered(exported(nn.Tanh(), (torch.randn(2),)), "openvino", tmp_path)
    code = """if True:
        import gc, signal, sys
        from pt2kit._judge.backends.delivered import open_artefacts
        first, second = (open_artefacts(sys.argv[1], threads=1) for _ in range(2))
        del first
        gc.collect()
        del second
        gc.collect()
        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGINT)
    """
    assert in_new_process(code, path) == "handled"


def decoder(kind="Llama", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(pretrained.WORDS), "pad_token_id": 0, "eos_token_id": None}
    config = getattr(transformers, f"{kind}Config")(
        initializer_range=0.2, **sizes, **heads, **tokens, **options
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def operators(path):
    import onnx

    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.slow
@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_decoder_writes_its_models_text(backend, tmp_path):
    model = decoder()
    archive = pretrained.archive(model, tmp_path, "--cache")
    path, report = delivered(archive, backend, tmp_path)
    assert "when it generates a text" in report.verified
    prompt = [2, 5, 6, 8]
    for options in ({}, {"num_beams": 3}, {"do_sample": True}):
        torch.manual_seed(0)
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=40, **options)
        written = pt2kit.generate(path, prompt, max_new_tokens=40, settings=options)
        assert list(written.ids) == expected[0, len(prompt) :].tolist()
    if backend == "onnxruntime":
        assert {"GroupQueryAttention", "RotaryEmbedding"} <= operators(path)
        assert not {"Softmax", "Neg", "Reciprocal", "Reshape"} & operators(path)
        assert b"pt2kit_cache" in path.read_bytes()


@pytest.mark.slow
def test_attention_with_a_far_window_is_not_taken_for_causal(tmp_path):
    need("onnxruntime")
    from pt2kit._export.caches import cached_programs
    from pt2kit._judge.backends.adapters.onnx_fusions import fuse

    program = pt2kit.to_exported(cached_programs(decoder("Mistral", sliding_window=4096))["model"])
    fuse(program)
    assert "scaled_dot_product_attention" in program.graph_module.code


@pytest.mark.slow
def test_an_encoder_and_its_decoder_generate_together(tmp_path, monkeypatch):
    model = pretrained.t5()
    archive = pretrained.archive(model, tmp_path, "--cache")
    path, report = delivered(archive, "onnxruntime", tmp_path)
    assert "with past_keys_0:2 = 1" in report.verified
    expected = model.generate(torch.tensor([[2, 5, 8, 3]]), max_new_tokens=6)[0, 1:].tolist()
    assert list(pt2kit.generate(path, "a film", max_new_tokens=6).ids) == expected

    from pt2kit._judge.backend_faults.trial import generation_verdict
    from pt2kit._judge.backends.backend import Backend
    from pt2kit._judge.policy import Criteria

    programs = pt2kit.load_all(archive)
    name = "encoder.final_layer_norm.weight"
    spoilt = pt2kit.with_weights(programs["encoder"], {name: -model.get_parameter(name).detach()})
    with Backend("onnxruntime") as backend:
        assert not generation_verdict(programs | {"encoder": spoilt}, backend, path, Criteria())
    (tmp_path / "model.encoder.onnx").unlink()
    with pytest.raises(errors.InputError, match=r"model\.encoder\.onnx' doesn't exist"):
        pt2kit.generate(path, "a film")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(256, 256)

    def forward(self, x, scale):
        return {"mean": self.head(x.mean(1)), "linear": (scale.float() * 2).bfloat16()}


@pytest.mark.slow
@pytest.mark.parametrize("backend", RUNTIMES)
def test_outputs_named_like_nodes_and_bfloat16_ports_work(backend, tmp_path):
    model, args = Encoder(), (torch.randn(4, 3, 256), torch.randn(3).bfloat16())
    path, report = delivered(exported(model, args), backend, tmp_path)
    assert ("PRECISION_HINT" in str(report.notes)) == (backend == "openvino")
    torch.testing.assert_close(pt2kit.run(path, args), model(*args))


@pytest.mark.slow
def test_a_pte_takes_the_standard_layout_and_a_useful_batch(tmp_path):
    class Pixels(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).flatten(1), x.permute(0, 2, 3, 1).view(x.shape[0], -1)

    model, example = Pixels(3, 4, 3), torch.randn(2, 8, 8, 3).permute(0, 3, 1, 2)
    program = exported(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    path, report = delivered(program, "xnnpack", tmp_path)
    assert "x:0 up to 32" in report.notes[0] and "channels-last" in report.notes[1]
    from executorch.runtime import Runtime

    x = torch.randn(32, 8, 8, 3).permute(0, 3, 1, 2)
    loaded = Runtime.get().load_program(path.read_bytes())
    results = loaded.load_method("forward").execute([x.contiguous()])
    torch.testing.assert_close(tuple(results), model(x))
    torch.testing.assert_close(pt2kit.run(path, x), model(x))
    assert pt2kit.compare(program, path).ok
    with pytest.raises(errors.InputError, match="at most 32"):
        pt2kit.run(path, torch.randn(33, 3, 8, 8))


def test_a_default_limit_shrinks_until_the_largest_value_fits():
    from pt2kit._judge.backends.catalog import BUILT_IN
    from pt2kit._judge.backends.size_limits import size_limits

    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = exported(nn.Upsample(2**22), (torch.randn(2, 1, 4),), dynamic_shapes=sizes)
    assert list(size_limits(program, BUILT_IN["xnnpack"]).values()) == [2**27 // (4 * 2**22)]
