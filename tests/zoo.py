"""Real models for tests and benchmarks: `python -m tests.zoo [NAME ...]` exports them to zoo/."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent.parent / "zoo"


@dataclass(frozen=True)
class Entry:
    hub_id: str
    auto_class: str
    blocks: str  # a selector for the model's repeated blocks
    objective: str  # a --grad argument that suits its logits


MODELS = {
    "resnet50": Entry(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        "resnet.encoder.stages.*",
        "logits[:,argmax]",
    ),
    "distilbert": Entry(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "distilbert.transformer.layer.*",
        "logits[:,argmax]",
    ),
    "gpt2": Entry(
        "openai-community/gpt2", "AutoModelForCausalLM", "transformer.h.*", "logits[:,-1,argmax]"
    ),
    "whisper": Entry(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        "model.*.layers.*",
        "logits[:,-1,argmax]",
    ),
    "smollm2": Entry(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        "model.layers.*",
        "logits[:,-1,argmax]",
    ),
}
SMALLEST = ("resnet50", "whisper")


def eager(name, **options):
    """The pretrained model, in float32 and eval mode."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entry = MODELS[name]
    auto_class = getattr(transformers, entry.auto_class)
    model = auto_class.from_pretrained(entry.hub_id, dtype=torch.float32, **options)
    model.config.use_cache = False
    return model.eval()


def inputs(name, batch=None, length=None):
    """Seeded keyword inputs. Only smollm2's archive takes other sizes than the default."""
    generator = torch.Generator().manual_seed(0)
    if name == "resnet50":
        return {"pixel_values": torch.randn(1, 3, 224, 224, generator=generator)}
    if name == "whisper":
        return {
            "input_features": torch.randn(1, 80, 3000, generator=generator),
            "decoder_input_ids": torch.randint(0, 50000, (1, 16), generator=generator),
        }
    default = (2, 32) if name == "smollm2" else (1, 128)
    shape = (batch or default[0], length or default[1])
    ids = torch.randint(0, 30000, shape, generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def archive(name):
    """The path of the model's archive, which stock torch exports on first use."""
    path = FOLDER / f"{name}.pt2"
    if not path.exists():
        kwargs = inputs(name)
        sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        dynamic_shapes = dict.fromkeys(kwargs, sizes) if name == "smollm2" else None
        exported = torch.export.export(eager(name), (), kwargs, dynamic_shapes=dynamic_shapes)
        FOLDER.mkdir(exist_ok=True)
        partial = FOLDER / f"{name}.partial.pt2"
        torch.export.save(exported, partial)
        partial.replace(path)
    return path


if __name__ == "__main__":
    for model_name in sys.argv[1:] or MODELS:
        print(archive(model_name))
