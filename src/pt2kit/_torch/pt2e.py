"""torchao's PT2E flow, with ExecuTorch's quantiser for XNNPACK."""

import operator
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from pt2kit._errors import InputError
from pt2kit._notices import quiet_logs
from pt2kit._torch.provenance import our_imports


def quantized_module(
    module: torch.nn.Module,
    names: Collection[str],
    calibrate: Callable[[Any], None],
    *,
    dynamic: bool,
) -> Any:
    """The FX module, with the layers of these node names in int8. Other nodes keep their names."""
    with quiet_logs(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with our_imports():
                from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
                from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
        except ImportError as error:
            raise InputError(
                f"quantising needs the package {(error.name or '').partition('.')[0]!r}",
                "Install it with: pip install 'pt2kit[quantize]'",
            ) from error

        class Quantizer(xnnpack.XNNPACKQuantizer):  # type: ignore[misc]
            def transform_for_annotation(self, model: torch.nn.Module) -> object:
                return model  # It would turn integer scalars into floats, which breaks indexing.

        quantizer = Quantizer()
        quantizer.set_global(
            xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
        )
        quantizer.set_filter_function(lambda node: node.name in names or node.op == "get_attr")
        prepared = prepare_pt2e(module, quantizer)
        with torch.no_grad():
            calibrate(prepared)
        return convert_pt2e(prepared)


def hide_batch_norms(module: Any) -> None:
    """Call each through a plain function, which the quantiser neither folds nor looks at."""

    def hidden(operator: Callable[..., object]) -> Callable[..., object]:
        def norm(*args: object, **kwargs: object) -> object:
            return operator(*args, **kwargs)

        return norm

    for node in module.graph.nodes:
        if node.op == "call_function" and "batch_norm" in str(node.target):
            node.target = hidden(node.target)
    module.recompile()


def copy_inputs_of(module: Any, names: Collection[str]) -> None:
    """Give each of these nodes a copy of its first operand, made just before it runs."""
    for node in list(module.graph.nodes):
        if node.name in names:
            with module.graph.inserting_before(node):
                copy = module.graph.call_function(torch.ops.aten.clone.default, node.args[:1])
            copy.meta = dict(node.args[0].meta)
            node.update_arg(0, copy)
    module.recompile()


def float_weights(prepared: Any, names: Collection[str]) -> dict[str, torch.Tensor]:
    """The weight of each of these layers, in a module that has its observers."""
    found = {}
    for node in prepared.graph.nodes:
        if node.name in names:
            weight = node.args[1]
            while weight.op != "get_attr":
                weight = weight.args[0]
            found[node.name] = operator.attrgetter(weight.target)(prepared).detach()
    return found


def named_arguments(node: Any) -> Iterable[tuple[str, object]]:
    """An FX node's arguments, by the names that its operator's schema gives them."""
    names = [argument.name for argument in node.target._schema.arguments]
    return [*zip(names, node.args, strict=False), *node.kwargs.items()]
