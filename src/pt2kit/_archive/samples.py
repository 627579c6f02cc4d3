"""Sample inputs: a pickled `(args, kwargs)`, flattened along the program's call structure."""

from pt2kit._archive.pickles import Record
from pt2kit._archive.torch_save import SavedFile
from pt2kit._errors import UnsafeError, UnsupportedError
from pt2kit._ir.tree import Tree
from pt2kit._ir.weights import Storage, Weight
from pt2kit._notices import notify


def read_samples(storage: Storage | None, tree: Tree) -> tuple[object, ...] | None:
    """A Weight or a literal for each user input, or None if the file has no usable samples.

    Nothing needs them, so those that we can't read are left out, with a notice. Damage is raised.
    """
    if storage is None or storage.nbytes == 0:
        return None
    try:
        saved = SavedFile(storage)
        if saved.value is None:
            return None
        leaves = tuple(_leaves(saved, saved.value, tree))
    except (UnsafeError, UnsupportedError) as error:
        notify(f"went on without the archive's sample inputs: {error.message}")
        return None
    return leaves if all(leaf.has_data for leaf in leaves if isinstance(leaf, Weight)) else None


def _unreadable(value: object) -> UnsupportedError:
    maker = value.maker if isinstance(value, Record) else type(value).__name__
    return UnsupportedError(f"only unpickling could rebuild what they hold ({maker[:200]})")


def _leaves(saved: SavedFile, value: object, tree: Tree) -> list[object]:
    if tree.type is not None:
        children = zip(_children(saved, value, tree), tree.children, strict=True)
        return [leaf for child, subtree in children for leaf in _leaves(saved, child, subtree)]
    if value is None or isinstance(value, int | float | str):
        return [value]
    weight = saved.weight(value, "sample input")
    if not weight.is_plain:
        raise _unreadable(value)
    return [weight]


def _children(saved: SavedFile, value: object, tree: Tree) -> list[object]:
    count = len(tree.children)
    if count == 0:
        return []
    options = [value] if isinstance(value, list | tuple) else []
    if isinstance(value, Record):
        for holder in (value, value.state):
            fields = holder.fields() if isinstance(holder, Record) else {}
            if tree.keys is not None and fields.keys() >= set(tree.keys):
                options.append([fields[key] for key in tree.keys])
        if tree.keys is not None and not all(type(key) is str for key in tree.keys):
            options.append([item for _, item in value.pairs])
        if tree.type and tree.type.startswith("collections."):
            options += [value.items, value.args]
    for option in options:
        if len(option) == count:
            return list(option)
    raise _unreadable(value)
