"""Which class of transformers a checkpoint is loaded as."""

import inspect
from typing import Any

from pt2kit._errors import InputError, listing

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
DTYPES = ("float32", "bfloat16", "float16", "auto")


def model_class(transformers: Any, config: Any, task: str | None) -> Any:
    """That of the task, or else the one that the config names.

    A timm config names none, but says whether the checkpoint has a classifier.
    """
    if task and task not in AUTO_CLASSES:
        raise InputError(f"there is no task {task!r}", f"Choose from {listing(AUTO_CLASSES, 12)}.")
    if task:
        return getattr(transformers, AUTO_CLASSES[task])
    if config.model_type == "timm_wrapper" and not config.architectures and config.num_labels:
        return transformers.TimmWrapperForImageClassification
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if name in AUTO_CLASSES.values() or (inspect.isclass(kind) and hasattr(kind, "forward")):
            return kind
    return transformers.AutoModel
