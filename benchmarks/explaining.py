"""Integrated gradients from a file, beside Captum on the eager model."""

import torch
from captum import attr

import pt2kit
from benchmarks.timing import in_turns, markdown, milliseconds, ratio
from tests import zoo

ROUNDS = 3
# The model, its tokens, whether its batch is dynamic, and the steps.
CASES = (
    ("distilbert", 16, False, 50),
    ("distilbert", 16, True, 50),
    ("distilbert", 128, False, 16),
    ("gpt2", 16, False, 32),
    ("resnet50", None, False, 16),
)


def program_of(name, model, inputs, is_dynamic):
    if name == "resnet50":
        return pt2kit.load(zoo.archive(name))
    if not is_dynamic:
        return pt2kit.load(torch.export.export(model, (), inputs))
    doubled = {key: tensor.repeat(2, 1) for key, tensor in inputs.items()}
    sizes = {key: {0: torch.export.Dim.DYNAMIC} for key in inputs}
    return pt2kit.load(torch.export.export(model, (), doubled, dynamic_shapes=sizes))


def row(name, tokens, is_dynamic, steps):
    model, inputs = zoo.eager(name), zoo.inputs(name, length=tokens)
    program = program_of(name, model, inputs, is_dynamic)
    data, *others = inputs.values()

    def scores(data, *others):
        logits = model(**dict(zip(inputs, (data, *others), strict=True))).logits
        return logits[:, -1] if logits.dim() == 3 else logits

    if tokens:
        peer = attr.LayerIntegratedGradients(scores, model.get_input_embeddings())
    else:
        peer = attr.IntegratedGradients(scores)
    options = {"target": 1, "n_steps": steps}
    times = in_turns(
        {
            "captum": lambda: peer.attribute(
                data,
                additional_forward_args=tuple(others) or None,
                return_convergence_delta=True,
                **options,
            ),
            "ours": lambda: pt2kit.explain(
                program, (), inputs, method="integrated-gradients", **options
            ),
        },
        ROUNDS,
    )
    return (
        f"{name}, {tokens} tokens" if tokens else name,
        "dynamic" if is_dynamic else "fixed at 1",
        steps,
        milliseconds(times["captum"]),
        milliseconds(times["ours"]),
        ratio(times["ours"], times["captum"]),
    )


def table(cases=CASES):
    header = ("Model", "Batch", "Steps", "Captum", "pt2kit", "Ratio")
    return markdown(header, [row(*case) for case in cases])
