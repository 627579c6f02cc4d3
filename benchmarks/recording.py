"""Whether the calls that `export` records are what hooks see, and what recording costs.

python -m benchmarks.recording [NAME ...]
"""

import sys

import torch
import transformers

import pt2kit
from benchmarks.timing import in_turns, markdown, ratio
from tests import zoo
from tests.export.repair.hooked import tally

_TEXT = """
    bert roberta albert electra mpnet deberta-v2 llama qwen3 gemma2 phi gpt_neox opt bloom falcon
    bart t5
""".split()
_VISION = ("vit", "deit", "convnext", "mobilenet_v2", "regnet", "swin")
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"), 16),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "pooler_hidden_size"), 32),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 32),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    "use_cache": False,
}
_SHALLOW = {
    "convnext": {"depths": [1] * 4, "hidden_sizes": [8] * 4},
    "regnet": {"depths": [1] * 4, "hidden_sizes": [8] * 4, "groups_width": 8},
    "swin": {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 8},
    "mobilenet_v2": {"depth_multiplier": 0.25},
}


def _model(name):
    if name in zoo.MODELS:
        return zoo.eager(name), zoo.inputs(name)
    usual = transformers.AutoConfig.for_model(name)
    sizes = _SHALLOW.get(name) or {k: v for k, v in _SMALL.items() if hasattr(usual, k)}
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    if name in _VISION:
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    names = ("input_ids", "decoder_input_ids") if config.is_encoder_decoder else ("input_ids",)
    return model, {key: torch.randint(5, 99, (2, 7)) for key in names}


def _cost(name):
    """`export`'s time beside that of the same check with no record."""
    model, inputs = _model(name)
    times = in_turns(
        {
            "with": lambda: pt2kit.export(model, (), inputs),
            "without": lambda: pt2kit.load(pt2kit.check(model, (), inputs).exported),
        },
        rounds=5,
    )
    return ratio(times["with"], times["without"])


def table(names=()):
    rows = []
    for name in names or (*zoo.MODELS, *_TEXT, *_VISION):
        model, inputs = _model(name)
        found = tally(model, pt2kit.export(model, (), inputs), (), inputs)
        rows.append([name, *map(len, found.values())])
        print(rows[-1], [a for key in list(found)[1:] for a in found[key][:4]], flush=True)
    text = markdown(["Model", "equal", "wrong", "marked", "absent"], rows)
    if names:
        return text
    return f"{text}\n\nWith recording, distilbert takes {_cost('distilbert')} times as long."


if __name__ == "__main__":
    print(table(sys.argv[1:]))
