"""What to tell the user about each cause of a fault: its kind, one sentence, and a rewrite."""

import textwrap
from typing import Any

from msgspec import Struct

from pt2kit._report.results.check import EXACT, GUARDED, Fix
from pt2kit._runtime.bridge.frames import Place

_CUSTOM_OP = (
    "wrap the code in a function decorated with @torch.library.custom_op('mylib::name', "
    "mutates_args=()), and give it a fake with @name.register_fake"
)
_ADVICE = {
    "branch": (
        "data-dependent-branch",
        "Python needs the truth of a tensor here, and tracing has no values.",
        "Compute both arms and pick with torch.where(condition, a, b), or use "
        "torch.cond(condition, if_true, if_false, (x,)). For a while, use torch.while_loop; for "
        "an assert, torch._check(condition.item()).",
    ),
    "library-branch": (
        "data-dependent-branch",
        "This call reaches a test of a tensor's values in {function}, and tracing has no values.",
        "Switch that test off or answer it with an argument (validate_args=False for a "
        "distribution, is_causal= for a transformer), or write the formula out yourself.",
    ),
    "number": (
        "data-dependent-value",
        "A tensor's value is needed as a Python number here, and tracing has no values.",
        "Keep it a tensor, or use .item() without int() or float() around it. For a loop count, "
        "loop to a fixed bound and mask each step: x = torch.where(i < count, step(x), x).",
    ),
    "key": (
        "data-dependent-value",
        "A number from a tensor is a key of a dict or a set here, and tracing has no values.",
        "Keep the table in a tensor and index that, as in torch.tensor([2, 3])[key], or compute "
        "each entry and pick with torch.where(key == 0, a, b).",
    ),
    "length": (
        "data-dependent-value",
        "len() is asked for a size that depends on data, and it can only give a Python number.",
        "Write x.shape[0] for len(x), which stays symbolic.",
    ),
    "size-test": (
        "data-dependent-branch",
        "Python tests a size that depends on data here, and tracing has no values.",
        "Export with fix=True, which keeps both arms. Or remove the special case: most operators "
        "take an empty tensor, though a custom one may be traced for 2 or more results only. Or "
        "compute both arms and pick with torch.where(torch.full((), n) == 0, a, b). If the test "
        "always comes out one way, say so before it, as in torch._check(n != 0).",
    ),
    "library-number": (
        "data-dependent-value",
        "{function}(), from a library, needs a tensor's value as a Python number.",
        "Give it the number, so that it need not count: its {unset} can be set, and is None here.",
    ),
    "size": (
        "data-dependent-value",
        "{name}() needs a size or count that comes from a tensor's values.",
        "If the number is known from shapes, pass the Python int. Otherwise use an operator that "
        "takes a symbolic size, such as torch.arange(n.item()), after torch._check(n >= 0); or "
        "work at a fixed largest size, and mask.",
    ),
    "loop": (
        "data-dependent-value",
        "A tensor is iterated or unpacked here, and its length depends on data.",
        "Loop over every possible entry (for i in range(limit)), and mask those that don't apply.",
    ),
    "tensor-list": (
        "data-dependent-value",
        "{name}() reads the value of each tensor in its list, and tracing has no values.",
        "Join them with torch.stack([a, b]).",
    ),
    "format": (
        "data-dependent-value",
        "A tensor's value is formatted as text here, and tracing has no values.",
        "Remove the message, or put it under `if not torch.compiler.is_exporting():`.",
    ),
    "numpy": (
        "leaves-torch",
        "A tensor is handed to NumPy here, where the tracer can't follow it.",
        f"Use the torch operator that does the same, or {_CUSTOM_OP}.",
    ),
    "pointer": (
        "leaves-torch",
        "{name}() hands a tensor's memory to other code, and a traced tensor has none.",
        f"Use torch operators, or {_CUSTOM_OP}.",
    ),
    "data": (
        "untraced-op",
        "The tracer doesn't record .data, so the program loses track of this tensor.",
        "Write .detach() instead of .data.",
    ),
    "data-assignment": (
        "untraced-op",
        "The tracer doesn't record an assignment to .data, so the program keeps the old values.",
        "Make a new tensor: y = y + (new - y).detach() also keeps y's gradient. For a weight or "
        "buffer, use `with torch.no_grad(): w.copy_(new)`.",
    ),
    "autograd": (
        "untraced-op",
        "The tracer doesn't record autograd's {name}.",
        "Write the derivative out as a formula in tensor operators, or move it out of forward.",
    ),
    "reseed": (
        "untraced-op",
        "The tracer doesn't record that torch's generator is seeded here.",
        "Draw the numbers once in __init__ and keep them with register_buffer, or seed outside "
        "forward.",
    ),
    "untraced": (
        "untraced-op",
        "The tracer can't record {name}, though it works in eager mode.",
        f"Get the same result from other operators, or {_CUSTOM_OP}.",
    ),
    "input-type": (
        "unregistered-type",
        "The input {name} is a {type}, which export can't take apart.",
        "{remedy}",
    ),
    "output-type": (
        "unregistered-type",
        "The {type} made here is part of the model's output, and export can't take it apart.",
        "{remedy}",
    ),
    "enum-key": (
        "unregistered-type",
        "An input has members of the enum {type} for keys, and torch can't run such a program.",
        "Use strings for keys, such as each member's .name.",
    ),
    "no-fake": (
        "missing-fake-kernel",
        "The operator {name} has no fake implementation that works without data.",
        "Register one that makes outputs of the right shape and dtype, such as "
        "torch.library.register_fake('{name}', lambda x, *rest: torch.empty_like(x)).",
    ),
    "wrong-fake": (
        "missing-fake-kernel",
        "The fake implementation of {name} gives {fake}, but the real one gives {real}.",
        "Make the function given to register_fake return the real shapes and dtypes.",
    ),
    "pinned": (
        "dim-specialized",
        "The dynamic size {size} becomes the Python number {value} here.",
        "Keep it symbolic: write x.shape[0] for len(x), drop int() and float(), use torch's "
        "functions for NumPy's or math's, and replace a loop over it by one batched operator.",
    ),
    "pinned-by-operator": (
        "dim-specialized",
        "{name}() works only if {condition} here, which fixes the dynamic size {size}.",
        "Take the other operand's size from the input, as in table[: x.shape[0]] (with a max= on "
        "the Dim that the table covers) or x.view(x.shape[0], -1). Or don't declare it dynamic.",
    ),
    "iterated": (
        "dim-specialized",
        "A tensor is taken apart into its rows here, so the program holds only if {condition}.",
        "Keep it one tensor, and replace a loop over its rows by one batched operator. No program "
        "can return a list whose length varies.",
    ),
    "recurrent": (
        "dim-specialized",
        "Torch traces {name}() step by step, so the program holds only if {condition}.",
        "Export with fix=True, which keeps {size} dynamic, or pad to one length.",
    ),
    "narrowed": (
        "dim-specialized",
        "The program would hold only if {condition}, which leaves out {size} = {witness}.",
        "Declare only the sizes that it takes, as in Dim('n', max=512) or 4 * Dim('n'). Or write "
        "one path for all: pick with torch.where(torch.full((), n) % 2 == 1, a, b), or pad by "
        "(-n) % k with no if, and declare the size as Dim.DYNAMIC.",
    ),
    "size-one": (
        "dim-specialized",
        "This line acts differently {when}, but the program doesn't: {difference}.",
        "Tracing takes a dynamic size to be 2 or more. Write one path for every size (name the "
        "axis in squeeze, or pick with torch.where(torch.full((), n) == 1, a, b)), or declare "
        "Dim('n', min=2).",
    ),
    "symbolic-size": (
        "dim-specialized",
        "This line needs a plain int, but a dynamic size is a SymInt while tracing.",
        "Use the size only in arithmetic and as an argument of torch's functions, or don't "
        "declare it dynamic.",
    ),
    "example-size": (
        "dim-specialized",
        "The example has {size} = {value}, and export fixes any size that is 0 or 1.",
        "Give an example in which that size is 2 or more. The program will still take 1.",
    ),
    "sizes": (
        "dim-specialized",
        "The program doesn't take the sizes that were asked for: {error}",
        "Declare each size that varies in dynamic_shapes, with a range that covers every input.",
    ),
    "unproven": (
        "dim-specialized",
        "Export can't prove what this line needs of a dynamic size: {error}",
        "Declare the size as Dim.DYNAMIC, which leaves the test to run time.",
    ),
    "state": (
        "state-mutation",
        "forward changes {name} here and later calls read it, but the program won't change it.",
        "Keep it in a tensor made in __init__ with register_buffer, and update that in place "
        "(add_, copy_, with torch.where for a first-call flag). Or pass it in and return it.",
    ),
    "lost-write": (
        "state-mutation",
        "The program doesn't repeat this write to the model's state: {difference} {when}.",
        "Keep the state in a buffer, and update it with `with torch.no_grad(): buffer.copy_(new)`.",
    ),
    "input-mutation": (
        "state-mutation",
        "forward changes a list or dict of its caller's here, but the program won't change it.",
        "Return the new entries, or write into the tensors that it holds with copy_.",
    ),
    "lazy": (
        "state-mutation",
        "This lazy module makes its weights on its first call, which hasn't happened yet.",
        "Call the model once on the example, then check it again.",
    ),
    "baked": (
        "baked-in-value",
        "A Python value here differs from call to call, but the program keeps the one it saw.",
        "Draw it with torch, as in torch.rand(()) or torch.empty(()).uniform_(a, b), or make it "
        "a tensor input.",
    ),
    "generator": (
        "baked-in-value",
        "The program keeps a torch.Generator as it was when traced: {difference} {when}.",
        "Drop generator= and seed outside forward, or draw the numbers once into a buffer.",
    ),
    "divergence": (
        "trace-divergence",
        "Tracing goes another way here than eager mode does: {difference} {when}.",
        "Make the test give one answer in both. While tracing, a dynamic size is a SymInt "
        "(write isinstance(n, (int, torch.SymInt))), a tensor is a subclass of Tensor, and "
        "is_compiling() and is_exporting() are true.",
    ),
    "hidden-code": (
        "trace-divergence",
        "This test hides code from the trace, which may change the result for other inputs.",
        "Write one path for both modes, with torch.where or torch.cond for a further condition. "
        "If the two arms are equal, add more_inputs that take each condition in them both ways.",
    ),
    "fast-path": (
        "trace-divergence",
        "Eager mode takes a fast path of torch's here, and tracing can't: {difference} {when}.",
        "The fast path gives zeros at padding. Leave padding out of what you compute from this, "
        "or build the encoder with enable_nested_tensor=False.",
    ),
    "training": (
        "train-mode",
        "This runs in training mode, and an exported program can't be switched to eval.",
        "Call model.eval() before exporting.",
    ),
    "unsaveable-type": (
        "wont-reload",
        "The model's {side} holds a {type}, which a new process wouldn't know how to load.",
        "Use a plain tuple or dict, as in `return tuple(result)`. An input's class may instead be "
        "registered with a serialized_type_name, at the top level of the module that defines it.",
    ),
    "own-type": (
        "wont-reload",
        "The model returns a {type}, so the file loads only in a process that imports {module}.",
        "Return its tensors in a plain tuple or dict.",
    ),
    "module-name": (
        "wont-reload",
        "torch.export.load can't read back the submodule name {name!r}.",
        "Use only letters, digits and underscores, as in {better!r}.",
    ),
    "sparse": (
        "wont-reload",
        "{name} is a sparse tensor, which torch.export.save can't write.",
        "Store it with .to_dense(), and use torch.mm. If it is too large for that, keep its "
        "indices and values in two buffers, and use index_add.",
    ),
    "idle-block": (
        "wont-reload",
        "Nothing uses what this block computes, and torch.export.load fails on such a block.",
        "Remove the block, or return what it computes.",
    ),
    "reload": (
        "wont-reload",
        "The program doesn't survive torch.export.save and load: {error}",
        "Get the same result from other operators, with only tensors and numbers as arguments.",
    ),
    "lowering": (
        "other",
        "The program can't be lowered to core ATen: {error}",
        "Get the same result without writing in place, or from other operators.",
    ),
    "strict": (
        "other",
        "Strict export can't follow this Python: {error}",
        "Move it out of forward, or export with strict=False, which just runs it.",
    ),
    "mismatch": (
        "other",
        "The program doesn't match the model from here on: {difference} {when}.",
        "Look for what the tracer can't see: writes through .data, NumPy or a shared storage, "
        "and tests of identity such as `a is b`. `pt2 compare` shows each module's error.",
    ),
    "shared-input": (
        "other",
        "The example passes one tensor twice, so the program takes those inputs for the same.",
        "Give each input a tensor of its own, as in (x, x.clone()).",
    ),
    "crash": (
        "other",
        "The program fails here {when}, though the model doesn't: {error}",
        "Tracing assumed something that held only for the example. Make this line work for "
        "every input, for instance with reshape for view.",
    ),
    "error": (
        "other",
        "This works in eager mode, but fails in export: {error}",
        "The cause isn't known. The finding's `exception` has torch's whole message.",
    ),
    "scripted": (
        "other",
        "This is a TorchScript module, and torch.export only traces Python.",
        "Export the module that was given to torch.jit.script or torch.jit.trace. With only a "
        "file, build the model from its source, and call "
        "model.load_state_dict(torch.jit.load(path).state_dict()).",
    ),
    "wrapped-forward": (
        "other",
        "The model's forward was replaced by a {type}, whose code export can't read.",
        "Put the model in a module whose forward calls it, or restore the class's own with "
        "`del model.forward`.",
    ),
    "module-conversion": (
        "other",
        "forward converts a module here, and tracing can't replace its weights.",
        "Call .to() on the module once, before exporting, and convert only tensors in forward.",
    ),
    "aliased-result": (
        "other",
        "A function given to torch.cond or a loop returns its input, or a view of it.",
        "Return a copy, as in `lambda t: t.clone()`.",
    ),
    "in-control-flow": (
        "data-dependent-value",
        "A tensor's value is needed as a Python number here, inside torch.cond or a loop.",
        "Keep it a tensor: read a row with x.index_select(0, i[None])[0], and write one with "
        "y = y.index_copy(0, i[None], row[None]).",
    ),
}

_BOTH_ARMS = "The branch becomes torch.cond, or else the example's arm is guarded."
_SYMBOLIC = "The number stays symbolic, or else the example's is guarded."
_NARROWER = (GUARDED, "The range of {size} is narrowed, unless a rewrite can keep it whole.")
_FIXES = {
    "branch": (EXACT, _BOTH_ARMS),
    "size-test": (EXACT, _BOTH_ARMS),
    "size-one": (EXACT, "The branch becomes torch.cond, or else a size of 1 is refused."),
    "library-branch": (GUARDED, "The program makes the test at run time."),
    "number": (EXACT, _SYMBOLIC),
    "key": (GUARDED, "The example's key is guarded."),
    "length": (EXACT, _SYMBOLIC),
    "size": (GUARDED, "The example's count is guarded, unless the operator has a symbolic form."),
    "loop": (EXACT, "The program counts the steps, or else the example's count is guarded."),
    "tensor-list": (EXACT, "The list of tensors is joined with torch.stack."),
    "format": (EXACT, "The tensor is not formatted while tracing."),
    "numpy": (EXACT, "NumPy's functions become torch's."),
    "data": (EXACT, "`.data` becomes `.detach()`."),
    "data-assignment": (EXACT, "The assignment to `.data` becomes a write in place."),
    "input-type": (EXACT, "The program takes {name} in plain form: a dict of an object's fields."),
    "output-type": (EXACT, "The program returns the {type} in plain form: a dict of its fields."),
    "unsaveable-type": (EXACT, "The {type} in the {side} is a plain tuple or dict."),
    "own-type": (EXACT, "The program returns the {type} in plain form: a dict of its fields."),
    "enum-key": (EXACT, "The program takes each key of the enum {type} by its name."),
    "no-fake": (EXACT, "A fake kernel for {name} is inferred from real runs."),
    "pinned": (EXACT, "The size stays symbolic, or else the example's is guarded."),
    "pinned-by-operator": _NARROWER,
    "iterated": (EXACT, "The program counts the rows when it runs."),
    "recurrent": (EXACT, "The steps of the sequence become a scan."),
    "autograd": (EXACT, "The derivative is traced into the graph."),
    "fast-path": (EXACT, "The program gives zeros at padding, as the fast path does."),
    "wrapped-forward": (EXACT, "The {type} is called from a plain function."),
    "module-conversion": (EXACT, "The conversion is left out, if it changes nothing."),
    "aliased-result": (EXACT, "The result is copied."),
    "in-control-flow": (EXACT, "The function is traced as it runs, without dynamo."),
    "library-number": (EXACT, _SYMBOLIC),
    "narrowed": _NARROWER,
    "example-size": (EXACT, "The example is widened, so that {size} is 2."),
    "shared-input": (EXACT, "Each input gets a tensor of its own."),
    "state": (EXACT, "{name} is kept in a buffer, which the program updates."),
    "input-mutation": (EXACT, "The new entries are only returned: the caller's container stays."),
    "divergence": (EXACT, "The test is made to give eager mode's answer."),
    "hidden-code": (EXACT, "The test is made to give eager mode's answer."),
    "module-name": (EXACT, "The program calls the submodule {better!r}."),
    "idle-block": (EXACT, "The block gets a result, which nothing reads."),
}


class Fault(Struct):
    """One cause at one place. Faults that share a cause and a line become one finding."""

    cause: str
    place: Place
    exception: BaseException | None = None
    details: dict[str, Any] = {}

    @property
    def kind(self) -> str:
        return _ADVICE[self.cause][0]

    def texts(self) -> tuple[str, str]:
        """The message and the hint."""
        details = {"error": describe(self.exception)} | self.details
        message, hint = (text.format(**details) for text in _ADVICE[self.cause][1:])
        return message.rstrip(".") + ".", hint


def known_fix(fault: Fault) -> Fix | None:
    """What a repair tries first for this fault. Only a repair can tell whether it works."""
    if fault.cause not in _FIXES:
        return None
    sort, description = _FIXES[fault.cause]
    return Fix(sort, description.format(**fault.details), fault.place.file, fault.place.line)


def shortened(text: str) -> str:
    """Torch's own words, whole if they fit in a paragraph, and else cut between two of them."""
    return textwrap.shorten(text, 700, placeholder=" ...")


def describe(error: BaseException | None) -> str:
    if error is None:
        return ""
    lines = str(error).strip().splitlines() or [""]
    # Torch often opens with what it was doing, and gives the cause on a later line.
    reasons = [line.strip() for line in lines[1:] if line.strip().startswith("Explanation:")]
    if lines[0].rstrip().endswith(":"):
        reasons = [line.strip() for line in lines[1:] if line.strip()]
    text = " ".join([lines[0], *reasons[:1]])
    return f"{type(error).__name__}: {shortened(text)}".rstrip(": ")
