"""A PEFT adapter, as the model that it makes of its base."""

from typing import Any

import torch

from pt2kit._data.processors.hugging_face import adapter_settings, extra, file_of, loading, located
from pt2kit._data.processors.tasks import AUTO_CLASSES
from pt2kit._errors import InputError, listing
from pt2kit._notices import notify

_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_PREFIX = "base_model.model."  # PEFT puts it before each name.
_TABLE_ENDINGS = ("weight", "base_layer.weight")
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


class PeftAdapter:
    """`base` is the source of the model that it was trained on, and `weights` are its own."""

    def __init__(self, source: str, settings: dict[str, Any]) -> None:
        self._source = source
        self._name, self._revision = located(source)
        self._settings = settings
        self._peft = extra("peft")
        self.base: str = settings["base"]
        with loading(source, "adapter"):
            saved = self._peft.load_peft_weights(self._name, device="cpu", **self._revision)
        self.weights = {name.removeprefix(_PREFIX): tensor for name, tensor in saved.items()}

    def config(self) -> Any:
        """The base's, unless one was saved with the adapter, set to the class that was trained.

        An adapter doesn't say how many labels it has, but its head shows that.
        """
        home = self._source if file_of(self._source, "config.json") else self.base
        with loading(home, "config") as load:
            config = load(extra("transformers").AutoConfig)
        task = _TASKS.get(self._settings.get("task_type") or "", "")
        named = (self._settings.get("auto_mapping") or {}).get("base_model_class")
        if trained := named or AUTO_CLASSES.get(task):
            config.architectures = [trained]
        head = next((self.weights[name] for name in _HEADS if name in self.weights), None)
        if head is not None and len(head) != config.num_labels:
            config.id2label = {number: f"LABEL_{number}" for number in range(len(head))}
            config.label2id = {label: number for number, label in config.id2label.items()}
        return config

    def merged_into(self, model: object) -> Any:
        """PEFT skips a weight for which the model has no place, so that is checked here."""
        self._fit_vocabulary(model)
        with loading(self._source, "adapter"):
            tuned = self._peft.PeftModel.from_pretrained(model, self._name, **self._revision)
        if tuned.active_peft_config.is_prompt_learning:
            raise InputError(
                "this adapter learns a prompt, which can't be merged into the weights",
                "Load it yourself, in script.py:func.",
            )
        taken = self._peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        places = {name.removeprefix(_PREFIX) for name in (*taken, *tuned.state_dict())}
        if unplaced := sorted(self.weights.keys() - places):
            raise InputError(
                f"{type(model).__name__} has no place for the adapter's {listing(unplaced, 2)}",
                "Choose the class that it was trained on with --task.",
            )
        with loading(self._source, "adapter"):
            merged = tuned.merge_and_unload()
        notify(f"merged the adapter into the weights of {self.base}")
        return merged

    def _fit_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds the whole, longer table."""
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Embedding) and module is model.get_input_embeddings():
                tables = (self.weights.get(f"{name}.{end}") for end in _TABLE_ENDINGS)
                if rows := max((len(table) for table in tables if table is not None), default=0):
                    model.resize_token_embeddings(rows, mean_resizing=False)
                return


def adapter_of(source: str) -> PeftAdapter | None:
    settings = adapter_settings(source)
    return PeftAdapter(source, settings) if settings else None


def config_of(source: str) -> Any:
    """The config of a model, or of the model that an adapter makes."""
    if adapter := adapter_of(source):
        return adapter.config()
    with loading(source, "config") as load:
        return load(extra("transformers").AutoConfig)
