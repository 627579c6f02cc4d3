"""What a call took and returned.

A file records neither, unless pt2kit exported it or export was asked to preserve the signature.
Otherwise a call's outputs are the values made inside it and used outside it, and its inputs are
the reverse. `doubts` says how far to trust that.
"""

from functools import cached_property

from msgspec import Struct, structs

from pt2kit._ir.calls.call_records import CallRecord, Nesting, call_records
from pt2kit._ir.calls.call_sites import ResultUse, site_of
from pt2kit._ir.calls.call_tree import Call, is_sequential, is_torch_leaf
from pt2kit._ir.graph.aliasing import PASS_THROUGH, alias_sources, is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand, Ref
from pt2kit._ir.graph.state import is_state
from pt2kit._ir.program import ModuleSignature, Program
from pt2kit._ir.spec import is_inexact
from pt2kit._ir.weights import Role

_RECURRENT_OPS = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell")
_RECURRENT_CLASSES = ("LSTM", "GRU", "RNN", "LSTMCell")
# These read a tensor's shape or type, which says nothing of who was handed it.
_METADATA_OPS = ("_assert_tensor_metadata", "sym_size", "sym_numel", "sym_stride")


class CallValues(Struct, frozen=True):
    """A call's inputs or outputs, in order. `guessed` if the file doesn't settle that order.

    `is_known` if the file or the class states them. `rivals` are others that the call may have
    returned instead, and `may_lack_result` says that the result may not be among either. `form`
    is how the values were nested, if that was recorded.
    """

    values: tuple[str, ...]
    guessed: bool
    is_known: bool = False
    rivals: tuple[str, ...] = ()
    may_lack_result: bool = False
    form: Nesting | None = None


def outputs_of(program: Program, call: Call) -> CallValues:
    return _table(program).outputs(call)


def inputs_of(program: Program, call: Call) -> CallValues:
    return _table(program).inputs(call)


def readers_of(program: Program, call: Call, value: str) -> list[Step]:
    """The steps after the call that read the value."""
    return [step for step in program.flow.users[value] if step.index > call.steps[-1].index]


def is_read_after(program: Program, call: Call, value: str) -> bool:
    return bool(readers_of(program, call, value)) or value in program.flow.outputs


def is_renaming(program: Program, step: Step) -> bool:
    """Whether the step gave back its operand itself. Export uses the new name from there on."""
    if not (step.node.op in PASS_THROUGH and step.reads and step.defines):
        return False
    before, after = program.flow.spec(step.reads[0]), program.flow.spec(step.defines[0])
    alike = (before.dtype, before.device, before.stride) == (
        after.dtype,
        after.device,
        after.stride,
    )
    acts = step.node.argument("train") or step.node.argument("copy")
    return alike and not acts and step.node.op != "detach"


def foreign_weights(program: Program, call: Call) -> list[str]:
    """What the call reads that comes from weights alone, and is not one of its own weights."""
    return _table(program).foreign(call)


def weight_derived(program: Program) -> set[str]:
    """The weights, and whatever is computed from weights alone."""
    return _table(program).derived


def _table(program: Program) -> "_Boundaries":
    return program.memo("boundaries", lambda: _Boundaries(program))


class _Boundaries:
    def __init__(self, program: Program) -> None:
        """Note every use of each value, and which values come from weights alone."""
        self._program = program
        self._flow = flow = program.flow
        self._outputs: dict[Call, CallValues] = {}
        self._inputs: dict[Call, CallValues] = {}
        results = program.results_among(program.graph.outputs)
        self._returned = set(flow.outputs)
        self._uses: dict[str, list[tuple[int, int]]] = {}
        self.derived = set(program.weight_inputs)
        for step in flow.steps:
            if step.node.op not in _METADATA_OPS:
                for position, name in enumerate(step.reads):
                    self._uses.setdefault(name, []).append((step.index, position))
            if step.reads and self.derived.issuperset(step.reads):
                self.derived.update(step.defines)
        for position, name in enumerate(flow.root.resolve(results)):
            self._uses.setdefault(name, []).append((len(flow.steps), position))

    def outputs(self, call: Call) -> CallValues:
        if call not in self._outputs:
            signature = self._signature(call)
            side = self._recorded(signature.outputs) if signature else None
            side = self._noted_outputs(call) or side or self._by_class(call) or self._by_use(call)
            if call.frame.guessed or self._may_be_several(call):
                side = structs.replace(side, guessed=True)
            self._outputs[call] = side
        return self._outputs[call]

    def inputs(self, call: Call) -> CallValues:
        if call not in self._inputs:
            signature = self._signature(call)
            side = self._recorded(signature.inputs) if signature else None
            self._inputs[call] = self._noted_inputs(call) or side or self._inputs_by_use(call)
        return self._inputs[call]

    def _record(self, call: Call) -> CallRecord | None:
        """Calls in a branch or a loop aren't recorded, though they may have a recorded number."""
        if not call.steps[-1].scope.runs_once:
            return None
        return call_records(self._program).get((call.path, call.frame.number))

    def _noted_outputs(self, call: Call) -> CallValues | None:
        """The recorded results, if the call still makes them. An edit may have cut off the last."""
        if (record := self._record(call)) is None:
            return None
        values = tuple(self._flow.synonyms.get(name, "") for name in record.outputs.values)
        made = {name for step in call.steps for name in step.defines}
        kept = tuple(name for name in values if name in made and self._flow.is_tensor(name))
        if not kept or kept != values[: len(kept)]:
            return None
        form = record.outputs.form if kept == values else None
        return CallValues(kept, guessed=False, is_known=True, form=form)

    def _noted_inputs(self, call: Call) -> CallValues | None:
        """The recorded arguments, if all are there before the call, and it reads those it did."""
        if (record := self._record(call)) is None:
            return None
        values = tuple(self._flow.synonyms.get(name, "") for name in record.inputs.values)
        read = {name for step in call.steps for name in step.reads}
        for place, name in enumerate(values):
            if not name or (name not in read and place not in record.inputs.unread):
                return None
            maker = self._flow.values[name].step
            if not self._flow.is_tensor(name) or (maker and maker.index >= call.entry.index):
                return None
        return CallValues(values, guessed=False, is_known=True, form=record.inputs.form)

    def foreign(self, call: Call) -> list[str]:
        weights = self._program.weight_inputs
        return [
            name
            for name in self._taken(call)
            if name in self.derived
            and not self._is_own_state(name, call)
            and not (name in weights and self._is_own_weight(weights[name], call))
        ]

    def _is_own_weight(self, name: str, call: Call) -> bool:
        """Under any of its tied names. A literal tensor in `forward` belongs to no module."""
        weight = self._program.weights[name]
        if weight.role not in (Role.PARAMETER, Role.BUFFER) and "lifted_tensor" in name:
            return True
        return any(tied.startswith(call.path + ".") for tied in self._tied[weight.identity])

    @cached_property
    def _tied(self) -> dict[object, list[str]]:
        names: dict[object, list[str]] = {}
        for name, weight in self._program.weights.items():
            names.setdefault(weight.identity, []).append(name)
        return names

    def _taken(self, call: Call) -> list[str]:
        """The tensors from outside that the call reads, in order of first use."""
        made = {name for step in call.steps for name in step.defines}
        reads = dict.fromkeys(name for step in call.steps for name in step.reads)
        return [
            name
            for name in reads
            if name not in made and self._flow.is_tensor(name) and not self._is_carried(name, call)
        ]

    def _inputs_by_use(self, call: Call) -> CallValues:
        values = [name for name in self._taken(call) if name not in self.derived]
        if len(values) > 1:  # What an earlier call left in the module's buffer is no argument.
            values = [name for name in values if not self._is_own_state(name, call)] or values
        foreign = self.foreign(call)
        if len(values) == 1 and foreign and (named := self._as_named(call, values[0], foreign)):
            return CallValues(named, guessed=False, is_known=True)
        values = values or foreign
        return CallValues(tuple(values), len(values) > 1 or call.frame.guessed)

    def _is_own_state(self, name: str, call: Call) -> bool:
        """Whether the value is one of the module's buffers, after a write in place."""
        root = self._written_root(name)
        weights = self._program.weight_inputs
        return root != name and root in weights and self._is_own_weight(weights[root], call)

    def _as_named(self, call: Call, value: str, foreign: list[str]) -> tuple[str, ...]:
        """The arguments of `self.pool(self.query, x)`: weights by name, and the one other."""
        site = site_of(self._program, call)
        if not (site and site.arguments and call.parent) or site.has_keywords:
            return ()
        program, prefix = self._program, call.parent.path + "." if call.parent.path else ""
        by_name = {
            tied: name
            for name in foreign
            if name in program.weight_inputs
            for tied in self._tied[program.weights[program.weight_inputs[name]].identity]
        }
        arguments = [
            by_name.get(prefix + text.partition(".")[2], value) if "." in text else value
            for text in site.arguments
        ]
        return tuple(arguments) if sorted(arguments) == sorted([value, *foreign]) else ()

    def renamed(self, call: Call) -> dict[str, str]:
        """Values of the call that are just one of its inputs under a new name, and that input."""
        made: set[str] = set()
        renamed: dict[str, str] = {}
        for step in call.steps:
            made.update(step.defines)
            if is_renaming(self._program, step):
                source, result = step.reads[0], step.defines[0]
                if source in renamed or source not in made:
                    renamed[result] = renamed.get(source, source)
        return renamed

    def _is_carried(self, name: str, call: Call) -> bool:
        """Whether the value is the input of a loop body that lies inside the call."""
        value = self._flow.values[name]
        return value.step is None and value.scope not in call.steps[-1].scope.lineage()

    def _signature(self, call: Call) -> ModuleSignature | None:
        count = call.frame.number
        return self._program.modules.get(f"{call.path}@{count}" if count else call.path)

    def _recorded(self, operands: tuple[Operand, ...]) -> CallValues | None:
        names = self._flow.root.names
        tensors = [ref.name for ref in operands if type(ref) is Ref and ref.kind == "tensor"]
        if tensors and all(name in names for name in tensors):
            return CallValues(tuple(names[name] for name in tensors), guessed=False, is_known=True)
        return None

    def _escaping(self, call: Call) -> list[str]:
        """The call's tensors that are used outside it, in order of first use."""
        inside = {step.index for step in call.steps}
        first_use = {}
        for step in call.steps:
            for name in step.defines:
                for use in self._uses.get(name, ()):
                    if use[0] not in inside:
                        first_use[name] = use
                        break
        return sorted(filter(self._flow.is_tensor, first_use), key=first_use.__getitem__)

    def _unused(self, call: Call, *, anywhere: bool = False) -> list[str]:
        """Tensors that nothing reads, last first. The call may have returned them."""
        owners = self._program.calls.owners
        return [
            name
            for step in reversed(call.steps)
            if (anywhere or owners[step.index] is call) and not self._is_side_effect(step, call)
            for name in step.defines
            if name not in self._uses and self._flow.is_tensor(name) and "_unused_" not in name
        ]

    def _is_side_effect(self, step: Step, call: Call) -> bool:
        """A write to part of a tensor, or to a weight, isn't made for its result."""
        if not is_in_place(step.node) or not step.reads:
            return not self._returned.isdisjoint(step.defines)
        root = self._written_root(step.reads[0])
        maker = self._flow.values[root].step
        if maker is None or maker.index < call.steps[0].index:
            return root in self.derived
        return bool(alias_sources(maker))

    def _written_root(self, name: str) -> str:
        """The name that a tensor had before it was written to in place."""
        while (step := self._flow.values[name].step) and is_in_place(step.node) and step.reads:
            name = step.reads[0]
        return name

    def _by_use(self, call: Call) -> CallValues:
        """What leaves the call, or else what it left unused, or else what it was given."""
        values = [name for name in self._escaping(call) if not self._is_kept(name, call)]
        if not values:
            return self._without_use(call)
        renamed = self.renamed(call)
        values = [name for name in values if name not in renamed] or values
        values.sort(key=lambda name: self._is_written_input(name, call))
        rivals: tuple[str, ...] = ()
        if is_state(self._program, values[0]):
            rivals = self.inputs(call).values
        elif values[0] in renamed or self._is_written_input(values[0], call):
            rivals = self._inexact(self._unused(call, anywhere=True))
        values += self._inexact(self._unused(call))
        return CallValues(tuple(values), len(values) > 1, rivals=rivals)

    def _inexact(self, names: list[str]) -> tuple[str, ...]:
        return tuple(name for name in names if is_inexact(self._flow.spec(name).dtype))

    def _without_use(self, call: Call) -> CallValues:
        """The outputs of a call that makes nothing which is used after it."""
        last = call.steps[-1]
        inputs = self.inputs(call).values
        read_later = tuple(v for v in inputs if self._uses.get(v, [(0, 0)])[-1][0] > last.index)
        # Decomposing drops an unused result, and keeps only what a check of its dtype reads.
        is_dropped = self._program.calls.is_functional and not is_torch_leaf(call)
        if values := self._unused(call):
            return CallValues(
                tuple(values), len(values) > 1, rivals=read_later, may_lack_result=is_dropped
            )
        if values := self._unused(call, anywhere=True):
            # These are its children's, which may be no more than their leftovers.
            is_open = len(values) > 1 or bool(read_later) or self._may_ignore_last_child(call)
            return CallValues(tuple(values), len(values) > 1, may_lack_result=is_dropped or is_open)
        # Nothing new leaves the call. It probably returned what it wrote to, or looked at.
        if written := self._written_by(call):
            return CallValues(written, guessed=True, rivals=read_later)
        made = [name for step in call.steps for name in step.defines if self._flow.is_tensor(name)]
        return CallValues(read_later or tuple(made[-1:]), guessed=True, may_lack_result=True)

    def _may_ignore_last_child(self, call: Call) -> bool:
        if not call.children or is_sequential(call):
            return False
        site = site_of(self._program, call.children[-1])
        return site is None or site.use is ResultUse.DROPPED

    def _written_by(self, call: Call) -> tuple[str, ...]:
        """The inputs that the call wrote to, or else the last tensor of its own that it did."""
        memory = self._program.calls.memory
        inside = {step.index for step in call.steps}
        inputs = [v for v in self.inputs(call).values if inside.intersection(memory.writers(v))]
        made = [name for step in call.steps for name in step.defines]
        mutations = [name for name in made if name in self._new_inputs]
        own = [
            name
            for step in call.steps
            for name in step.defines
            if not alias_sources(step) and inside.intersection(memory.writers(name))
        ]
        return tuple(inputs or mutations or own[-1:])

    @cached_property
    def _new_inputs(self) -> set[str]:
        """What a functional graph returns for the inputs that the model wrote to."""
        pairs = zip(self._program.output_bindings, self._program.graph.outputs, strict=True)
        outputs = [value for binding, value in pairs if binding.role is Role.USER_INPUT_MUTATION]
        return set(self._flow.root.resolve(outputs))

    def _is_kept(self, name: str, call: Call) -> bool:
        """Whether the value is the module's buffer, which only its own next call reads."""
        if not self._is_own_state(name, call):
            return False
        owners = self._program.calls.owners
        owner = owners[self._flow.values[name].step.index]  # type: ignore[union-attr]
        return all(
            index < len(owners) and owners[index].path == owner.path
            for index, _ in self._uses[name]
        )

    def _is_written_input(self, name: str, call: Call) -> bool:
        step = self._flow.values[name].step
        while step and step.index >= call.steps[0].index:
            if not (is_in_place(step.node) and step.reads):
                return False
            step = self._flow.values[step.reads[0]].step
        return True

    def _by_class(self, call: Call) -> CallValues | None:
        """The order that torch's own attention and recurrent modules are documented to have."""
        if not call.class_name.startswith("torch.nn."):
            return None
        if call.short_class == "MultiheadAttention":
            projection = f"{call.path}.out_proj.weight"
            weights = self._program.weight_inputs
            sources = [next((v for v, name in weights.items() if name == projection), "")]
        elif call.short_class in _RECURRENT_CLASSES:
            fused = [step for step in call.steps if step.node.op in _RECURRENT_OPS]
            if not fused:
                values = set(self._escaping(call) + self._unused(call))
                made = [name for step in call.steps for name in step.defines if name in values]
                return CallValues(tuple(made), True)
            sources = list(fused[0].defines)
        else:
            return None
        rank = {name: position for position, name in enumerate(sources)}
        for step in call.steps:
            if inherited := [rank[name] for name in step.reads if name in rank]:
                rank = dict.fromkeys(step.defines, min(inherited)) | rank
        spare = [name for name in sources if name not in self._uses and name not in self.derived]
        found = dict.fromkeys(self._escaping(call) + self._unused(call) + list(filter(None, spare)))
        renamed = self.renamed(call)
        ordered = sorted(found.keys() - renamed, key=lambda name: (rank.get(name, len(rank)), name))
        ranks = [rank.get(name, len(sources)) for name in ordered]
        is_known = ranks == list(range(len(ranks)))
        return CallValues(tuple(ordered), not is_known, is_known) if ordered else None

    def _may_be_several(self, call: Call) -> bool:
        """Before torch 2.6, a module called twice in a row leaves one run of nodes."""
        if self._program.origin.schema >= (8, 0):
            return False
        owners = self._program.calls.owners
        places = [(step.node.target, owners[step.index].path) for step in call.steps]
        periods = (size for size in range(1, len(places) // 2 + 1) if len(places) % size == 0)
        return any(places[size:] == places[:-size] for size in periods)
