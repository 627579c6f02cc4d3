"""Whatever a stored description can ask for has a limit, and loading a model sends nothing."""

import dataclasses
import json
import os

import pytest
import torch
from msgspec import structs

import pt2kit
from pt2kit._archive.description import description_of
from pt2kit._data.processors import hugging_face as processors
from pt2kit._data.processors.chat_template import render
from pt2kit._ir.weights import BytesStorage
from tests.files import program_of

MEL = {"rate": 16000, "samples": 16000, "window": 4, "hop": 2, "mel_filters": [[1, 1]] * 3}
DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
GROWING = json.dumps({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 40}})
SETTINGS = {
    "samples": ({"sound": MEL | {"samples": 10**10}}, "danger"),
    "rate": ({"sound": MEL | {"rate": 10**10}}, "danger"),
    "spectrogram": ({"sound": MEL | {"samples": 2**24, "hop": 1}}, "danger"),
    "window": ({"sound": MEL | {"window": 0}}, "damage"),
    "mel filters": ({"sound": MEL | {"mel_filters": [[1], [1, 2], [1]]}}, "damage"),
    "pixels": ({"image": {"size": [8192, 8192]}}, "danger"),
    "edge": ({"image": {"crop": [1, 10**6]}}, "danger"),
    "pad_id": ({"text": {"tokenizer": "{}", "pad_id": -1}}, "damage"),
    "pads_to": ({"text": {"tokenizer": "{}", "pads_to": 10**10}}, "danger"),
    "lengthen": ({"text": {"tokenizer": GROWING}}, "danger"),
    "num_beams": ({"decoding": {"num_beams": 10**6}}, "damage"),
    "opening": ({"decoding": {"opening": [[1]] * 10**4}}, "danger"),
}


def described(folder, **fields):
    program, member = program_of(torch.nn.ReLU(), (torch.ones(2),)), "extra/description.json"
    origin = structs.replace(
        program.origin,
        extras={member: BytesStorage(json.dumps({"version": 1, **fields}).encode())},
        metadata={"pt2kit_description": member},
    )
    pt2kit.save(dataclasses.replace(program, origin=origin), folder / "model.pt2")
    return folder / "model.pt2"


@pytest.mark.parametrize("name", SETTINGS)
def test_a_bad_setting_is_refused_on_loading_and_fails_the_audit(name, tmp_path):
    fields, kind = SETTINGS[name]
    path = described(tmp_path, **fields)
    with pytest.raises(pt2kit.Error, match=name):
        description_of(pt2kit.load(path))
    report = pt2kit.audit(path)
    assert not report.ok
    assert report.findings[0].kind == kind


def test_the_audit_names_a_chat_template(tmp_path):
    path = described(tmp_path, text={"tokenizer": "{}", "chat_template": "{{ 1 }}"})
    assert "chat template" in str(pt2kit.audit(path))


def test_a_template_renders():
    template = "{% set n = namespace(a=dict(b=bos)) %}{{ n.a.b }}{{ messages[0].content }}"
    assert render(template, "é 語", {"bos": "<s>"}) == "<s>é 語"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "secon"),
        ("{{ 'a ' * 2000000 }}", "characters"),
        ("{{ 'a'.center(2 ** 31) }}", "MiB|characters"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", "private"),
    ],
)
def test_a_template_has_limits(template, reason):
    with pytest.raises(pt2kit.Error, match=reason):
        render(template, "a", {})


class Recording:
    """Stands in for a class of transformers."""

    @staticmethod
    def from_pretrained(name, **options):
        from huggingface_hub.utils import build_hf_headers

        agent = build_hf_headers(token=False)["user-agent"]
        return name, options.get("revision"), agent, os.getenv("DISABLE_SAFETENSORS_CONVERSION")


def test_loading_sends_no_usage_data_and_asks_for_no_conversion():
    pytest.importorskip("transformers")
    before = dict(os.environ)
    with processors.loading("hf:owner/name", "model") as load:
        _, _, agent, no_conversion = load(Recording)
    assert "torch" not in agent
    assert no_conversion == "1"
    assert os.environ.keys() & set(processors._SILENCING_VARIABLES) <= before.keys()


def test_an_adapters_base_is_loaded_at_the_revision_that_it_names(tmp_path):
    pytest.importorskip("transformers")
    settings = {"base_model_name_or_path": "owner/name", "revision": "v2"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with processors.loading(processors.home_of(str(tmp_path), "config.json"), "model") as load:
        assert load(Recording)[:2] == ("owner/name", "v2")
