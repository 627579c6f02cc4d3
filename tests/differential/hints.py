"""Whether stock torch's graph hints that a call returned more than it shows."""

POOLING = ("mean", "sum", "amax", "select")


def hints_at_another_result(exported, address):
    """True unless just one tensor leaves the call, which neither pools nor leaves anything over."""
    path, _, number = address.partition("@")
    nodes = [node for node in exported.graph.nodes if _is_in_call(node, path, number)]
    tensors = [node for node in nodes if hasattr(node.meta.get("val"), "shape")]
    leaving = [node for node in tensors if any(user not in nodes for user in node.users)]
    unused = [node for node in tensors if not node.users and not _name(node).endswith("_")]
    if len(leaving) != 1 or unused:
        return True
    return any(
        _name(node) in POOLING and node.args[0] in nodes and _axes(leaving[0]) < _axes(node.args[0])
        for node in tensors
    )


def _is_in_call(node, path, number):
    stack = node.meta.get("nn_module_stack") or {}
    return any(own == path and key.partition("@")[2] == number for key, (own, _) in stack.items())


def _name(node):
    return getattr(node.target, "__name__", "").partition(".")[0]


def _axes(node):
    return sum(size != 1 for size in node.meta["val"].shape)
