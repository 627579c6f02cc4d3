"""A PEFT adapter's folder exports as the model that it makes."""

import pytest
import torch

import pt2kit
from pt2kit.errors import InputError
from tests import pretrained
from tests.pretrained import bert, llama, tokenizer, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[2, 5, 6, 8, 3]])


@pytest.fixture(autouse=True)
def _a_torchao_that_peft_takes():
    try:
        peft.import_utils.is_torchao_available()
    except ImportError as error:
        pytest.skip(str(error))


def tuned(model, folder, **options):
    """With an adapter that changes the model, as a trained one does."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_a_language_model_with_added_tokens_generates_as_peft_does(task, tmp_path):
    model = transformers.LlamaForCausalLM.from_pretrained(pretrained.saved(llama(), tmp_path / "a"))
    model.resize_token_embeddings(14)
    adapted = tuned(model, tmp_path / "lora", task_type=task)
    expected = adapted.generate(input_ids=IDS, max_new_tokens=8, do_sample=False)[0, 5:].tolist()
    program = pt2kit.export(tmp_path / "lora", cache=True)
    written = pt2kit.generate(program, "a good film", max_new_tokens=8, select="lm_head")
    assert list(written.ids) == expected
    scores = written.traces[0].activations["lm_head"][0, -1]
    torch.testing.assert_close(scores, adapted(IDS).logits[0, -1], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_classifier_gets_the_adapters_own_head(pt2, tmp_path):
    base = pretrained.saved(bert(), tmp_path / "base")
    labels = {"id2label": dict(enumerate("abc")), "ignore_mismatched_sizes": True}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, **labels)
    adapted = tuned(model, "lora", task_type="SEQ_CLS")
    assert "random" not in pt2("export", "lora", "-o", "lora.pt2")
    found = pt2("run", "lora.pt2", "--text", "a good film", "--json")
    expected = adapted(**tokenizer()("a good film", return_tensors="pt")).logits
    torch.testing.assert_close(torch.tensor(found["values"]["logits"]), expected)
    assert found["answers"][0]["choices"][0]["label"] == f"LABEL_{expected.argmax()}"


def test_an_adapter_that_the_class_would_ignore_is_refused(tmp_path):
    model = transformers.LlamaForCausalLM.from_pretrained(pretrained.saved(llama(), tmp_path / "a"))
    tuned(model, tmp_path / "lora")
    with pytest.raises(InputError, match="no place for the adapter's"):
        pt2kit.export(tmp_path / "lora", task="feature-extraction")
