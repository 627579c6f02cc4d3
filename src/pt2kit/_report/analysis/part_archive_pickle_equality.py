"""Whether two `torch.save` files hold the same object, judged without unpickling either."""

from collections.abc import Mapping

from pt2kit._archive.container import Member
from pt2kit._archive.pickles import Persistent, Record, read_pickle
from pt2kit._archive.torch_save import find_pickle
from pt2kit._ir.weights import Pickled


def same_content(first: Pickled, second: Pickled) -> bool:
    """Their bytes may still differ, in a file's serial number or in how storages are numbered."""
    (ours, our_blobs), (theirs, their_blobs) = _content(first), _content(second)
    pending = [(ours, theirs)]
    seen: set[tuple[int, int]] = set()  # A pickle can hold one object many times, or in a cycle.
    while pending:
        a, b = pending.pop()
        if (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        match a, b:
            case Persistent((_, kind, str(key), *_)), Persistent((_, other_kind, str(other), *_)):
                if key not in our_blobs or other not in their_blobs:
                    return False
                if bytes(our_blobs[key].view()) != bytes(their_blobs[other].view()):
                    return False
                pending.append((kind, other_kind))
            case Record(), Record() if a.maker == b.maker:
                pending += [(a.args, b.args), (a.state, b.state)]
                pending += [(a.pairs, b.pairs), (a.items, b.items)]
            case (list() | tuple(), list() | tuple()):
                if len(a) != len(b):
                    return False
                pending += zip(a, b, strict=True)
            case float(), float() if a.hex() == b.hex():  # NaN is the same as NaN here.
                continue
            case _ if isinstance(a, float) or a != b:
                return False
    return True


def _content(pickled: Pickled) -> tuple[object, Mapping[str, Member]]:
    data, blobs = find_pickle(pickled.storage)
    value = read_pickle(data)
    if pickled.key is not None and isinstance(value, Record):
        value = value.fields().get(pickled.key)
    return value, blobs
