"""Exports that are right for the model."""

import pytest
import torch

import pt2kit
from pt2kit.errors import InputError
from tests import pretrained
from tests.pretrained import bert, transformers


@pytest.mark.slow
def test_the_task_dtype_and_a_range_can_be_chosen(tmp_path):
    options = ["--task=feature-extraction", "--dtype=bfloat16", "--dim=input_ids:0=1..4"]
    program = pt2kit.load(pretrained.archive(bert(), tmp_path, *options))
    inputs = dict(pretrained.tokenizer()(["a film"] * 5, return_tensors="pt"))
    output = pt2kit.run(program, (), {name: tensor[:4] for name, tensor in inputs.items()})
    assert output["last_hidden_state"].dtype == torch.bfloat16
    with pytest.raises(InputError, match="4"):
        pt2kit.run(program, (), inputs)


@pytest.mark.slow
def test_python_has_the_same_choices(tmp_path):
    choices = {"task": "feature-extraction", "dtype": torch.bfloat16}
    folder = pretrained.saved(bert(), tmp_path)
    program = pt2kit.export(folder, dims={"input_ids:0": (1, 4)}, **choices)
    inputs = dict(pretrained.tokenizer()(["a film"] * 5, return_tensors="pt"))
    output = pt2kit.run(program, (), {name: tensor[:4] for name, tensor in inputs.items()})
    assert output["last_hidden_state"].dtype == torch.bfloat16
    with pytest.raises(InputError, match="4"):
        pt2kit.run(program, (), inputs)
    with pytest.raises(InputError, match="no size ids:0"):
        pt2kit.export(folder, dims={"ids:0": (1, 4)})
    with pytest.raises(InputError, match="are for hf:ID"):
        pt2kit.export(torch.nn.Tanh(), torch.ones(1), **choices)


@pytest.mark.slow
def test_the_likeliest_words_for_a_mask(pt2, tmp_path):
    model = bert("MaskedLM")
    path = pretrained.archive(model, tmp_path)
    (found,) = pt2("run", path, "--text", "a [MASK] film", "--json")["answers"]
    fill = transformers.pipeline("fill-mask", model, tokenizer=pretrained.tokenizer())
    expected = {each["token_str"]: each["score"] for each in fill("a [MASK] film")}
    assert {c["label"]: c["probability"] for c in found["choices"]} == pytest.approx(expected, 1e-4)


def test_a_timm_model_keeps_its_classifier(pt2):
    timm = pytest.importorskip("timm")
    from PIL import Image

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models.save_for_hf(model, "timm", safe_serialization=True)
    image = Image.radial_gradient("L").resize((290, 201)).convert("RGB")
    image.save("wide.png")
    pt2("export", "timm", "-o", "timm.pt2")
    found = pt2("run", "timm.pt2", "--image", "wide.png", "--json")["values"]["logits"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(torch.tensor(found), model(transform(image)[None]))


@pytest.mark.slow
def test_siglip_gets_texts_of_full_length(tmp_path):
    if "siglip_text_model" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers can't load SigLIP's text model alone")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.SiglipTextConfig(
        vocab_size=12, max_position_embeddings=24, num_hidden_layers=1, **sizes
    )
    model = transformers.SiglipTextModel(config).eval()
    words = pretrained.tokenizer()
    words.model_input_names = words.init_kwargs["model_input_names"] = ["input_ids"]
    for part in (model, words):
        part.save_pretrained(tmp_path / "siglip")
    program = pt2kit.export(tmp_path / "siglip")
    expected = model(**words("a film", padding="max_length", return_tensors="pt")).pooler_output
    for name, processor in (("stored", None), ("named", str(tmp_path / "siglip"))):
        options = {"select": "head", "processor": processor}
        store = pt2kit.record(program, [{"text": "a film"}], tmp_path / name, **options)
        torch.testing.assert_close(store["head"][:], expected)


@pytest.mark.slow
def test_clip_scores_any_number_of_images_against_any_number_of_texts(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = transformers.CLIPConfig(
        text_config={**sizes, "vocab_size": 12, "bos_token_id": 2, "eos_token_id": 3},
        vision_config={**sizes, "patch_size": 112},
    )
    model = transformers.CLIPModel(config).eval()
    pretrained.image_processor("CLIP")().save_pretrained(tmp_path)
    program = pt2kit.export(pretrained.saved(model, tmp_path))
    texts = pretrained.tokenizer()(["a film", "a good", "bad film"], return_tensors="pt")
    inputs = {name: texts[name] for name in ("input_ids", "attention_mask")}
    inputs["pixel_values"] = torch.randn(1, 3, 224, 224)
    found = pt2kit.run(program, (), inputs)["logits_per_image"]
    torch.testing.assert_close(found, model(**inputs).logits_per_image, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_detector_takes_the_sizes_that_its_processor_makes(pt2):
    from PIL import Image

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=8, num_queries=2, **sizes)
    model = transformers.DetrForObjectDetection(config).eval()
    model.class_labels_classifier.bias.data[1] = 3
    model.bbox_predictor.layers[-1].bias.data = torch.tensor([0.3, -0.2, -1.0, -2.0])
    processor = pretrained.image_processor("Detr")(size={"shortest_edge": 32, "longest_edge": 60})
    for part in (model, processor):
        part.save_pretrained("detr")
    image = Image.linear_gradient("L").resize((90, 61)).convert("RGB")
    image.save("wide.png")
    pt2("export", "detr", "-o", "detr.pt2")
    found = pt2("run", "detr.pt2", "--image", "wide.png", "--json")["answers"]
    output = model(**processor([image], return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output)
    torch.testing.assert_close(torch.tensor([each["box"] for each in found]), expected["boxes"])
    chances = torch.tensor([each["choices"][0]["probability"] for each in found])
    torch.testing.assert_close(chances, expected["scores"])
