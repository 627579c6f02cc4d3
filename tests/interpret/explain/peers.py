"""Each method by Captum, or by a few lines on a transformers model."""

import math

import torch
from captum import attr
from torch.nn import functional

OF_THE_INPUT = ("gradient", "gradient-x-input", "integrated-gradients", "occlusion")


def assert_same_map(actual, expected, share=2e-3):
    """Within a share of the largest value, which must not be zero."""
    largest = float(expected.detach().abs().max())
    assert largest > 0
    torch.testing.assert_close(actual, expected.detach().float(), atol=share * largest, rtol=0)


def for_image(method, model, x, target, n_steps):
    def scores(x):
        return model(x).logits

    x = x.clone().requires_grad_()
    if method == "gradient":
        return attr.Saliency(scores).attribute(x, target, abs=False)
    if method == "gradient-x-input":
        return attr.InputXGradient(scores).attribute(x, target)
    if method == "integrated-gradients":
        return attr.IntegratedGradients(scores).attribute(x, target=target, n_steps=n_steps)
    window = (x.shape[1], *(math.ceil(side / 7) for side in x.shape[2:]))
    return attr.Occlusion(scores).attribute(x, window, window, target=target)


def text_scores(model):
    """A classifier's scores, or those at each row's last token."""

    def scores(ids, mask):
        result = model(ids, attention_mask=mask)[0]
        last = mask.cumsum(1).argmax(1)
        return result[torch.arange(len(ids)), last] if result.dim() == 3 else result

    return scores


def for_text(method, model, inputs, target, n_steps):
    scores, layer = text_scores(model), getattr(model, "encoder", model).get_input_embeddings()
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    options = {"target": target, "additional_forward_args": (mask,)}
    if method == "occlusion":
        return attr.FeatureAblation(scores).attribute(ids, **options) * mask
    if method == "integrated-gradients":
        peer = attr.LayerIntegratedGradients(scores, layer)
        return peer.attribute(ids, n_steps=n_steps, **options).sum(-1)
    peer = attr.LayerGradientXActivation(scores, layer, multiply_by_inputs=method != "gradient")
    values = peer.attribute(ids, **options)
    return values.norm(dim=-1) if method == "gradient" else values.sum(-1)


def outputs_of(modules, run):
    """What each module returned first in the run, and the run's own result."""
    seen = []

    def keep(module, args, output):
        seen.append(output if isinstance(output, torch.Tensor) else output[0])

    hooks = [module.register_forward_hook(keep) for module in modules]
    result = run()
    for hook in hooks:
        hook.remove()
    return seen, result


def grad_cam(model, layer, x, target, as_planes=lambda tensor: tensor):
    (values,), result = outputs_of([model.get_submodule(layer)], lambda: model(x))
    (gradient,) = torch.autograd.grad(result.logits[:, target].sum(), values)
    weights = as_planes(gradient).mean((2, 3), keepdim=True)
    return over(x, (weights * as_planes(values)).sum(1, keepdim=True).relu())


def over(x, planes):
    return functional.interpolate(planes, x.shape[2:], mode="bilinear")


@torch.no_grad()
def rollout(model, inputs):
    """`[rows, tokens, tokens]`. The model's attention must be eager."""
    maps = model(**inputs, output_attentions=True).attentions
    identity = reach = torch.eye(maps[0].shape[-1])
    for own in maps:
        reach = (own.mean(1) + identity) / 2 @ reach
    return reach


@torch.no_grad()
def lens(model, inputs, blocks, norm):
    """The scores at the first row's last token, after each block."""
    hidden, _ = outputs_of(blocks, lambda: model(**inputs))
    last = inputs["attention_mask"][0].cumsum(0).argmax()
    return torch.stack([model.get_output_embeddings()(norm(own[0, last])) for own in hidden])
