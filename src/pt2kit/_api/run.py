"""pt2kit.run"""

import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from pt2kit._api.load import load, load_all
from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._errors import InputError, NotFoundError, listing
from pt2kit._ir.program import Program
from pt2kit._judge.backends.catalog import is_delivered
from pt2kit._notices import notify
from pt2kit._runtime.arrays import is_tensor
from pt2kit._runtime.artefact import Artefact
from pt2kit._runtime.calls import named_results
from pt2kit._runtime.containers import Inputs, flatten_arguments, unflatten


def run(
    program: Loadable,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    any_batch: bool = False,
    device: DeviceLike = None,
    trust: bool = False,
) -> Any:
    """Run the program. Neither it nor the inputs are changed.

    Args:
        program: A `Program`, or anything that `load` takes. Load it once to run it often. Or the
            path of an .onnx, .pte or .xml, which runs on its own runtime and stays loaded.
        args: The positional inputs, as in `torch.export.export`. Without these or `kwargs`, the
            archive's sample inputs are used.
        kwargs: The keyword inputs.
        any_batch: Take any size for the first axis where export fixed it.
        device: Where to run, such as "cpu" or "cuda:0".
        trust: Allow weights that need real unpickling, which runs code from the file.

    Returns:
        What the model would. It is attached to autograd only if an input requires grad. An artefact
        gives NumPy arrays, unless an input is a tensor.

    Raises:
        InputError: The inputs don't fit the program.
        RunError: The program can't run here, or a node failed.

    Example:
        output = pt2kit.run("model.pt2", torch.tensor([[1, 2, 3]]))
    """
    loaded = main_program(program)
    call = Inputs(args, kwargs)
    if not isinstance(loaded, Artefact):
        from pt2kit._runtime import run as runtime

        return runtime.run(load(loaded, trust=trust), call, any_batch=any_batch, device=device)
    if loaded.user_inputs and not call.is_given:
        raise no_samples(loaded)
    leaves = flatten_arguments(loaded, call)
    results = list(named_results(loaded, leaves, any_batch=any_batch, device=device).values())
    if any(map(is_tensor, leaves)):
        from pt2kit._runtime.tensors import from_numpy

        results = [from_numpy(own) if isinstance(own, np.ndarray) else own for own in results]
    return unflatten(loaded.out_tree, iter(results))


def no_samples(artefact: Artefact) -> InputError:
    return InputError("an artefact has no sample inputs", f"Give {listing(artefact.user_inputs)}.")


def runnable_programs(source: Loadable | Mapping[str, Program]) -> Mapping[str, Program]:
    """The programs of an archive, or those of an artefact and the files beside it."""
    if isinstance(source, Mapping):
        return source
    if not is_delivered(source):
        return load_all(source)
    from pt2kit._judge.backends.delivered import open_artefacts

    return open_artefacts(cast(str, source))


def main_program(source: Loadable | Mapping[str, Program]) -> Program:
    """The program that `load` picks. A notice names any others, since this is then only a part."""
    if is_delivered(source):  # Each of its programs is a file, and this is the one that was named.
        return next(iter(runnable_programs(source).values()))
    if isinstance(source, Mapping):
        names = list(source)
        if len(names) > 1 and DEFAULT_NAME not in names:
            raise NotFoundError(
                "the archive holds several programs",
                f"Choose from {listing(names)} with --program, or `load(name=)` in Python.",
            )
        name = DEFAULT_NAME if DEFAULT_NAME in names else names[0]
        program = source[name]
    elif isinstance(source, str | os.PathLike | bytes):
        archive = Archive(source)
        names, name, program = archive.names, archive.pick(None), archive.program()
    else:
        return load(source)
    if others := [other for other in names if other != name]:
        notify(
            f"using only the program {name!r}, and not {listing(others)}; choose one with "
            "--program, or `load(name=)` in Python"
        )
    return program
