"""The steps that sentence-transformers takes after the encoder, as a part of the model."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from pt2kit._data.processors.hugging_face import (
    EMBEDDING,
    file_of,
    json_of,
    loading,
    sentence_steps,
)
from pt2kit._errors import InputError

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
