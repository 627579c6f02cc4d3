"""A Hugging Face model, set up for export, with example inputs and their dynamic sizes."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

from pt2kit._data.processors.adapters import adapter_of, config_of
from pt2kit._data.processors.hugging_face import (
    EMBEDDING,
    Processor,
    extra,
    file_of,
    json_of,
    loading,
    sentence_steps,
)
from pt2kit._data.processors.sounds import Sound
from pt2kit._data.processors.tasks import DTYPES, model_class
from pt2kit._data.user_code import ModelAndInputs
from pt2kit._errors import InputError, listing
from pt2kit._notices import notify
from pt2kit._torch.tracing import assume

if TYPE_CHECKING:
    from PIL.Image import Image

# Of unequal length, so that the example has padding and the mask is really traced.
_TEXTS = ("A short example.", "Exported programs run the same way everywhere, or so we hope.")
_SEQUENCES = "input_ids attention_mask token_type_ids decoder_input_ids input_values".split()
_DECODER_LENGTH = 5
# The older flags of a pooling's config, in the order in which their results are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
# Settings that would change the embedding, each with the one value that we follow.
_USUAL = {
    "transformer_task": "feature-extraction",
    "module_input_name": EMBEDDING,
    "module_output_name": EMBEDDING,
    "use_residual": False,
    "truncate_dim": None,
    "processing_kwargs": None,
    "tokenizer_args": None,
    "model_args": None,
    "config_args": None,
}


class HubOptions(Struct, frozen=True, kw_only=True):
    """What overrides the defaults for a Hugging Face model. `export` describes each."""

    task: str | None = None
    dtype: str = "float32"
    dims: Mapping[str, tuple[int, int]] = {}
    processor: str | None = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InputError(f"can't load a model in {self.dtype}", f"Choose {listing(DTYPES)}.")

    def refuse_for_a_module(self) -> None:
        if self.task or self.dims or self.dtype != "float32":
            raise InputError("--task, --dtype and --dim are for hf:ID", "Set them in your script.")


def pretrained_model(source: str, options: HubOptions) -> nn.Module:
    """The class of the task, or that the config names, in eval mode, and with no cache."""
    adapter = adapter_of(source)
    config = adapter.config() if adapter else config_of(source)
    # timm saves a new head's size among its arguments too, and transformers would pass it twice.
    (getattr(config, "model_args", None) or {}).pop("num_classes", None)
    embeds_sentences = options.task is None and bool(sentence_steps(source))
    with loading(adapter.base if adapter else source, "model") as load:
        kind = model_class(extra("transformers"), config, options.task)
        if embeds_sentences and not kind.__name__.endswith("EncoderModel"):
            kind = extra("transformers").AutoModel  # Its config may name an earlier life's head.
        model, report = load(
            kind,
            config=config,
            dtype="auto" if options.dtype == "auto" else getattr(torch, options.dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=adapter is not None,  # It may bring a head of another size.
        )
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if adapter:
        model = adapter.merged_into(model)
        missing -= adapter.weights.keys()
    if missing and options.task is None:
        raise InputError(
            f"the checkpoint lacks {listing(sorted(missing), 3)}, which would be random",
            "Name the task with --task (task=), which also accepts random weights.",
        )
    if missing:
        notify(f"the checkpoint lacks {listing(sorted(missing), 3)}, so they are random")
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    if embeds_sentences:
        add_sentence_head(model, source)
    model.register_forward_pre_hook(_tie_sizes, with_kwargs=True)
    loaded: nn.Module = model.eval()
    return loaded


def with_example(
    model: nn.Module,
    processor: str,
    dims: Mapping[str, tuple[int, int]],
    texts: Sequence[str] = (),
    images: Sequence[str] = (),
) -> ModelAndInputs:
    """The model with keyword inputs that the named processor makes, and their dynamic sizes."""
    own = Processor(processor)
    inputs = example_inputs(model, own, texts, images)
    dtype = getattr(model, "dtype", torch.float32)
    inputs = {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()}
    sizes = dynamic_sizes(inputs)
    if "pixel_values" in inputs and _keeps_aspect(own):
        sizes["pixel_values"] |= {2: Dim.AUTO, 3: Dim.AUTO}
        if "pixel_mask" in sizes:
            sizes["pixel_mask"] |= {1: Dim.AUTO, 2: Dim.AUTO}
    for size, limits in dims.items():
        name, axis = _axis_in_range(size, limits, inputs)
        sizes[name][axis] = Dim.DYNAMIC(min=limits[0], max=limits[1])
    return ModelAndInputs(model=model, args=(), kwargs=inputs, dynamic_shapes=sizes)


def _axis_in_range(size: str, limits: object, inputs: dict[str, torch.Tensor]) -> tuple[str, int]:
    """The input and axis that `size` names. The example must lie within its limits."""
    name, _, axis = size.rpartition(":")
    if name not in inputs or not axis.isdecimal() or int(axis) >= inputs[name].ndim:
        raise InputError(f"there is no size {size}", f"The inputs are {listing(inputs)}.")
    match limits:
        case (int() as low, int() as high) if low < high:
            if low <= (length := inputs[name].shape[int(axis)]) <= high:
                return name, int(axis)
            raise InputError(
                f"{size} is {length} in the example, not in {low}..{high}",
                "Give an example that fits, with --text or --image.",
            )
    raise InputError(f"the range of {size} can't be {limits!r}", "Give (low, high).")


def _keeps_aspect(processor: Processor) -> bool:
    """Whether the size of its result follows the image's, as a detector's does."""
    square = _pictures()[0]
    made = (processor.images([each]) for each in (square, square.resize((384, 256))))
    shapes = {tuple(tensors["pixel_values"].shape) for tensors in made}
    return len(shapes) > 1 and all(len(shape) == 4 for shape in shapes)


def example_inputs(
    model: nn.Module, processor: Processor, texts: Sequence[str], images: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Keyword inputs with a batch of at least two, since torch would fix a batch of one."""
    takes = inspect.signature(model.forward).parameters.keys()
    main = getattr(model, "main_input_name", "")
    made: dict[str, Any] = {}
    if images or (hasattr(model, "config") and "pixel_values" in takes and _sees(model, main)):
        made |= processor.images(_at_least_two(images) or _pictures())
    if main in ("input_features", "input_values") and not texts:
        made |= processor.sound(_tones(processor.part("feature_extractor")))
    elif texts or ("input_ids" in takes and hasattr(model, "config")):
        made |= processor.text(_at_least_two(texts) or _TEXTS)
    inputs = {name: value for name, value in made.items() if name in takes}
    if not inputs or (main and main not in inputs):
        raise InputError(
            f"can't make inputs for {type(model).__name__}, which takes {listing(takes, 4)}",
            "Return the model and its inputs from a function, and name it as script.py:func.",
        )
    if "decoder_input_ids" in takes and getattr(model.config, "is_encoder_decoder", False):
        rows = len(next(iter(inputs.values())))
        ids = torch.arange(rows * _DECODER_LENGTH).view(rows, -1) + 3
        ids[:, 0] = getattr(model.config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = ids
    return inputs


def dynamic_sizes(names: Collection[str]) -> dict[str, dict[int, object]]:
    """A length has limits that only the model knows, so torch is left to find them."""
    return {
        name: {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if name in _SEQUENCES else {}) for name in names
    }


def _tie_sizes(model: nn.Module, _: object, inputs: dict[str, torch.Tensor]) -> None:
    """Tells export which sizes are one. It would give a mask that is only indexed its own."""
    # A model such as CLIP scores every image against every text, so each has a batch of its own.
    pairs_all = hasattr(model, "logit_scale")
    firsts: dict[bool, Any] = {}
    for name, tensor in inputs.items():
        first = firsts.setdefault(pairs_all and name.startswith("pixel_"), tensor)
        assume(tensor.shape[0] == first.shape[0])
    if "pixel_mask" in inputs and "pixel_values" in inputs:
        for axis in (-2, -1):
            assume(inputs["pixel_mask"].shape[axis] == inputs["pixel_values"].shape[axis])
    sequence = inputs.get("input_ids", inputs.get("input_values"))
    for name in ("attention_mask", "token_type_ids"):
        if name in inputs and sequence is not None:
            assume(inputs[name].shape[1] == sequence.shape[1])


def _sees(model: Any, main: str) -> bool:
    """A language model that can also be shown images is exported for text alone."""
    return main == "pixel_values" or not model.can_generate()


def _at_least_two(items: Sequence[str]) -> list[str]:
    return list(items) * (2 if len(items) == 1 else 1)


def _pictures() -> list["Image"]:
    pixels = np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), dtype=np.uint8)
    return [extra("PIL.Image").fromarray(each) for each in pixels]


def _tones(extractor: Any) -> list[Sound]:
    """If there is a mask, the second is shorter, so that the mask is really traced."""
    rate = extractor.sampling_rate
    seconds = np.arange(rate, dtype=np.float32) / rate
    low, high = (0.3 * np.sin(2 * np.pi * pitch * seconds) for pitch in (220, 330))
    length = 3 * rate // 4 if extractor.return_attention_mask else rate
    return [Sound(low, rate), Sound(high[:length], rate)]


class SentencePooling(nn.Module):
    def __init__(self, modes: list[str]) -> None:
        super().__init__()
        self.modes = modes

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._pooled(mode, hidden, mask[..., None]) for mode in self.modes], -1)

    def _pooled(self, mode: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if mode == "max":
            return hidden.masked_fill(mask == 0, -torch.inf).amax(1)
        weights = mask.float()
        if mode in ("cls", "lasttoken", "weightedmean"):
            places = weights.cumsum(1) * weights  # From 1 on, whichever side the padding is on.
            wanted = 1 if mode == "cls" else weights.sum(1, keepdim=True)
            weights = places if mode == "weightedmean" else (places == wanted).float()
        total = weights.sum(1).clamp(min=1e-9)
        if mode == "mean_sqrt_len_tokens":
            total = total.sqrt()
        return ((hidden * weights).sum(1) / total).to(hidden.dtype)


class Normalize(nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(embedding, dim=-1)


def add_sentence_head(model: nn.Module, source: str) -> None:
    """Gives the model the further output `sentence_embedding`."""
    (kind, folder), *rest = sentence_steps(source)
    if kind != "Pooling":
        raise _refusal(f"{kind} module")
    general = _checked(json_of(source, "config_sentence_transformers.json"))
    own = json_of(source, "sentence_bert_config.json")
    _checked({name: value for name, value in own.items() if name != "module_output_name"})
    pooling = json_of(source, f"{folder}/config.json")
    if general.get("default_prompt_name") and not pooling.get("include_prompt", True):
        raise _refusal("include_prompt")
    flagged = [mode for flag, mode in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if not set(modes) <= set(_MODES.values()):
        raise _refusal("pooling_mode")
    model.sentence_pooling = SentencePooling(modes)
    head = nn.Sequential(*(_step(source, *step) for step in rest))
    model.sentence_head = head.to(next(model.parameters()).dtype)
    model.register_forward_hook(_with_embedding, with_kwargs=True)


def _with_embedding(model: Any, args: Any, kwargs: Any, output: Any) -> dict[str, object]:
    hidden = output.last_hidden_state
    mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
    if mask is None:
        mask = torch.ones_like(hidden[..., 0])
    return {**output, EMBEDDING: model.sentence_head(model.sentence_pooling(hidden, mask))}


def _step(source: str, kind: str, folder: str) -> nn.Module:
    if kind not in ("Normalize", "Dense", "Dropout"):
        raise _refusal(f"{kind} module")
    settings = _checked(json_of(source, f"{folder}/config.json"))
    if kind != "Dense":
        return Normalize() if kind == "Normalize" else nn.Identity()
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise _refusal(f"activation_function, {activation}")
    with loading(source, f"weights in {folder}"):
        if path := file_of(source, f"{folder}/model.safetensors"):
            weights = load_file(path)
        else:
            path = file_of(source, f"{folder}/pytorch_model.bin") or "pytorch_model.bin is missing"
            weights = torch.load(path, map_location="cpu", weights_only=True)
        sizes = (settings["in_features"], settings["out_features"])
        linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        linear.load_state_dict({k.removeprefix("linear."): v for k, v in weights.items()})
    return nn.Sequential(linear, getattr(nn, activation)())


def _checked(settings: Mapping[str, object]) -> Mapping[str, Any]:
    for name, usual in _USUAL.items():
        if settings.get(name) and settings[name] != usual:
            raise _refusal(name)
    return settings


def _refusal(what: str) -> InputError:
    return InputError(
        f"pt2kit can't apply this sentence-transformers model's {what}",
        "--task feature-extraction exports the encoder alone. For the whole model, return it "
        "from a function, and name that as script.py:func.",
    )
