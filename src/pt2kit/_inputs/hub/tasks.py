"""Which class of transformers a checkpoint is loaded as."""

import inspect
from typing import Any

AUTO_CLASSES = {
    "feature-extraction": "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "image-classification": "AutoModelForImageClassification",
    "object-detection": "AutoModelForObjectDetection",
    "audio-classification": "AutoModelForAudioClassification",
}


def model_class(transformers: Any, config: Any, task: str | None) -> Any:
    """That of the task, or else the one that the config names.

    A timm config names none, but says whether the checkpoint has a classifier.
    """
    if task:
        return getattr(transformers, AUTO_CLASSES[task])
    if config.model_type == "timm_wrapper" and not config.architectures and config.num_labels:
        return transformers.TimmWrapperForImageClassification
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    kinds = (kind for kind in named if inspect.isclass(kind) and hasattr(kind, "forward"))
    return next(kinds, transformers.AutoModel)
