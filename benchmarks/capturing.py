"""Capturing every module, beside a plain run and other ways to do it."""

import torch

import pt2kit
from benchmarks.allocator import keep_freed_memory
from benchmarks.timing import WARM, in_turns, markdown, ratio
from tests import zoo
from tests.models import hooked

ROUNDS = 9


def with_hooks(model, inputs):
    with hooked(model) as seen:
        model(**inputs)
    return seen


def retained_gradients(model, inputs):
    """Eager hooks with `retain_grad`. The weights' gradients are dropped, not accumulated."""
    kept = []

    def keep(_, __, output):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.retain_grad()
            kept.append(output)

    handles = [module.register_forward_hook(keep) for module in model.modules()]
    with torch.enable_grad():
        model(**inputs).logits.sum().backward()
    model.zero_grad()
    for handle in handles:
        handle.remove()
    return kept


def our_gradients(program, inputs):
    return pt2kit.capture(program, (), inputs, grad_of=lambda output: output["logits"].sum())


def beside_a_run(name):
    program, inputs = pt2kit.load(zoo.archive(name)), zoo.inputs(name)
    times = in_turns(
        {
            "run": lambda: pt2kit.run(program, (), inputs),
            "all": lambda: pt2kit.capture(program, (), inputs),
        },
        ROUNDS,
        warm_up=WARM,
    )
    return ratio(times["all"], times["run"])


def beside_peers(name):
    model, inputs, program = zoo.eager(name), zoo.inputs(name), pt2kit.load(zoo.archive(name))
    unflattened = torch.export.unflatten(torch.export.load(zoo.archive(name)))
    forward = {
        "ours": lambda: pt2kit.capture(program, (), inputs),
        "hooks": lambda: with_hooks(model, inputs),
        "unflatten": lambda: with_hooks(unflattened, inputs),
    }
    backward = {
        "ours": lambda: our_gradients(program, inputs),
        "hooks": lambda: retained_gradients(model, inputs),
    }
    times, gradients = in_turns(forward, ROUNDS, warm_up=WARM), in_turns(backward, 3)
    return [
        *(ratio(times["ours"], times[peer]) for peer in ("hooks", "unflatten")),
        ratio(gradients["ours"], gradients["hooks"]),
    ]


def first_block():
    program, inputs = pt2kit.load(zoo.archive("gpt2")), zoo.inputs("gpt2")
    first = {"select": "transformer.h.0", "output": False}
    times = in_turns(
        {
            "run": lambda: pt2kit.run(program, (), inputs),
            "first": lambda: pt2kit.capture(program, (), inputs, **first),
        },
        ROUNDS,
        warm_up=WARM,
    )
    return ratio(times["first"], times["run"])


@torch.no_grad()
def table():
    default = {name: beside_a_run(name) for name in zoo.MODELS}
    keep_freed_memory()
    rows = [[name, beside_a_run(name), default[name], *beside_peers(name)] for name in zoo.MODELS]
    header = [
        "Model",
        "/ plain run",
        "The same, default allocator",
        "/ eager hooks that clone",
        "/ hooks on `unflatten`",
        "With gradients / `retain_grad` hooks",
    ]
    first = f"The first of GPT-2's 12 blocks, with `output=False`: {first_block()} of a plain run."
    return f"{markdown(header, rows)}\n\n{first}"
