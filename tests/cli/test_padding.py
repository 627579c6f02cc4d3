"""--text pads only where that is harmless, and an objective knows where the padding is."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import pt2kit
from tests import models
from tests.files import program_of

WORDS = ["[PAD]", "[UNK]", "a", "b", "c", "d"]
TEXTS = ["--text", "a b", "--text", "d c b a", "--processor", "words"]
SHORT, LONG = torch.tensor([[2, 3]]), torch.tensor([[5, 4, 3, 2]])
SIZES = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}


class Placed(nn.Module):
    """Counts positions from 0."""

    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(6, 4), nn.Embedding(9, 4)

    def forward(self, input_ids, attention_mask):
        places = self.places(torch.arange(input_ids.shape[1]))
        return {"logits": (self.embed(input_ids) * places * attention_mask[..., None]).cumsum(1)}


class Mean(Placed):
    def forward(self, input_ids):
        return self.embed(input_ids).mean(1)


@pytest.fixture
def run(pt2):
    """Saves a model and a tokenizer that pads on the left, and runs a verb on the two texts."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", padding_side="left"
    )
    tokenizer.save_pretrained("words")

    def invoke(model, count, verb, *options, status=0):
        args = tuple(torch.ones(2, 5, dtype=torch.int64) for _ in range(count))
        pt2kit.save(program_of(model, args, dynamic_shapes=(SIZES,) * count), "m.pt2")
        return pt2(verb, "m.pt2", *TEXTS, "-o", "out.safetensors", *options, status=status)

    return invoke


def test_padding_that_would_change_a_result_is_refused(run):
    assert "takes no mask" in run(Mean(), 1, "run", status=2)


@pytest.mark.slow
def test_padding_to_a_fixed_length_must_be_harmless_too(run, pt2):
    run(Placed(), 2, "run")
    ids = torch.ones(1, 5, dtype=torch.int64)
    for model, status in ((Mean(), 2), (models.language_model()[0], 0)):
        pt2kit.save(program_of(model, (ids,)), "fixed.pt2")
        printed = pt2("run", "fixed.pt2", "--text", "a b", "--processor", "words", status=status)
        assert ("read the padding" in printed) == bool(status)


@pytest.mark.slow
def test_a_causal_model_needs_no_mask(run):
    model, _ = models.language_model()
    run(model, 1, "run")
    assert_close(load_file("out.safetensors")["logits"][:1, :2], model(SHORT)["logits"])


def test_padding_goes_where_positions_count_right(run):
    run(model := Placed(), 2, "run")
    expected = model(SHORT, torch.ones_like(SHORT))["logits"]
    assert_close(load_file("out.safetensors")["logits"][:1, :2], expected)


def test_a_model_that_reads_its_last_position_is_padded_on_the_left(run):
    class Last(Placed):
        def forward(self, input_ids, attention_mask):
            return (self.embed(input_ids) * attention_mask[..., None]).cumsum(1)[:, -2:].prod(1)

    run(model := Last(), 2, "run")
    (found,) = load_file("out.safetensors").values()
    assert_close(found[:1], model(SHORT, torch.ones_like(SHORT)))


@pytest.mark.slow
def test_last_is_each_rows_last_real_token(run):
    model, _ = models.language_model()
    run(model, 1, "capture", "--select", "embed", "--grad", "logits[:,last,argmax]")
    gradient = load_file("out.safetensors")["grad/embed"]
    for row, ids in enumerate((SHORT, LONG)):
        with models.hooked(model, gradients=True) as seen:
            model(ids)["logits"][0, -1].max().backward()
        assert_close(gradient[row, : ids.shape[1]], seen["embed"].grad[0], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:.*picks padding")
def test_an_index_that_lands_on_padding_is_warned_of():
    from pt2kit._data.objective import parse_objective

    model, mask = Placed(), torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])
    inputs = {"input_ids": LONG.repeat(2, 1), "attention_mask": mask}
    program, output = program_of(model, (), inputs), model(**inputs)
    for harmless in ("logits[1,-1]", "logits[:,0,3]", "logits[:,last,3]"):
        parse_objective(program, harmless)(output, inputs)
    with pytest.warns(UserWarning, match="picks padding.*`last` on axis 1"):
        parse_objective(program, "logits[:,-1,argmax]")(output, inputs)
