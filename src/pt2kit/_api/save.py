"""pt2kit.save"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, BinaryIO

from pt2kit._api.load import load, load_all
from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._runtime.bridge.save import prepared, write
from pt2kit._runtime.bridge.sources import Loadable

if TYPE_CHECKING:
    import torch


def save(
    programs: Loadable | Mapping[str, Loadable],
    file: str | os.PathLike[str] | BinaryIO,
    *,
    strip: bool = False,
    weights: bool = True,
    device: "str | torch.device | None" = None,
    plain_outputs: bool = False,
    drop_unused: bool = False,
) -> None:
    """Write an archive that stock torch 2.9 and later load. A failure leaves the old file whole.

    Args:
        programs: Anything that `load` takes, or `{name: program}`. Of an archive, every
            program is written.
        file: A path or a binary file.
        strip: Remove source text, absolute paths and sample values.
        weights: If False, leave out the weights' data.
        device: Retarget the programs to this device.
        plain_outputs: Make them return dicts and tuples in place of other classes.
        drop_unused: Leave out the weights that no node reads.

    Raises:
        InputError: The file can't be written, or the format can't hold a program.

    Example:
        pt2kit.save("model.pt2", "public.pt2", strip=True)
    """
    named: Mapping[str, Loadable] = (
        programs if isinstance(programs, Mapping) else load_all(programs)
    )
    if len(named) == 1 and named is not programs:
        named = {DEFAULT_NAME: next(iter(named.values()))}
    place = None if device is None else str(device)
    ready = {
        name: prepared(
            load(source),
            strip=strip,
            weights=weights,
            device=place,
            plain_outputs=plain_outputs,
            drop_unused=drop_unused,
        )
        for name, source in named.items()
    }
    write(ready, file)
