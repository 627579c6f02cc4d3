"""What a call took and returned.

A file records neither, unless export was asked to preserve the signature. So a call's outputs
are the values made inside it and used outside it, and its inputs are the reverse.
"""

from msgspec import Struct

from pt2kit._ir.aliasing import PASS_THROUGH, alias_sources, is_in_place
from pt2kit._ir.calls import Call
from pt2kit._ir.dtypes import is_inexact
from pt2kit._ir.flow import Step
from pt2kit._ir.graph import Operand, Ref
from pt2kit._ir.program import ModuleSignature, Program
from pt2kit._ir.weights import RESULT_ROLES

_RECURRENT_OPS = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell")
_RECURRENT_CLASSES = ("LSTM", "GRU", "RNN", "LSTMCell")
# These read a tensor's shape or type, which says nothing of who was handed it.
_METADATA_OPS = ("_assert_tensor_metadata", "sym_size", "sym_numel", "sym_stride")


class Side(Struct, frozen=True):
    """A call's inputs or outputs, in order. `guessed` if the file doesn't settle that order."""

    values: tuple[str, ...]
    guessed: bool


def outputs_of(program: Program, call: Call) -> Side:
    return _table(program).outputs(call)


def inputs_of(program: Program, call: Call) -> Side:
    return _table(program).inputs(call)


def renamed_inputs(program: Program, call: Call) -> dict[str, str]:
    """Values of the call that are just one of its inputs under a new name, and that input."""
    return _table(program).renamed(call)


def weight_derived(program: Program) -> set[str]:
    """The weights, and whatever is computed from weights alone."""
    return _table(program).derived


def _table(program: Program) -> "_Boundaries":
    return program.memo("boundaries", lambda: _Boundaries(program))


class _Boundaries:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._flow = flow = program.flow
        self._outputs: dict[Call, Side] = {}
        roles = [binding.role for binding in program.output_bindings]
        results = [
            v for v, r in zip(program.graph.outputs, roles, strict=True) if r in RESULT_ROLES
        ]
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

    def outputs(self, call: Call) -> Side:
        if call not in self._outputs:
            signature = self._signature(call)
            side = self._recorded(signature.outputs) if signature else None
            side = side or self._by_class(call) or self._by_use(call)
            if call.frame.guessed or self._may_be_several(call):
                side = Side(side.values, True)
            self._outputs[call] = side
        return self._outputs[call]

    def inputs(self, call: Call) -> Side:
        signature = self._signature(call)
        if signature and (side := self._recorded(signature.inputs)):
            return side
        made = {name for step in call.steps for name in step.defines}
        taken = dict.fromkeys(
            name
            for step in call.steps
            for name in step.reads
            if name not in made and self._flow.is_tensor(name) and not self._is_carried(name, call)
        )
        values = [name for name in taken if name not in self.derived]
        if not values:
            weights, own = self._program.weight_inputs, call.path + "."
            values = [name for name in taken if not weights.get(name, "").startswith(own)]
        return Side(tuple(values), len(values) > 1 or call.frame.guessed)

    def renamed(self, call: Call) -> dict[str, str]:
        made: set[str] = set()
        renamed: dict[str, str] = {}
        for step in call.steps:
            made.update(step.defines)
            if step.node.op in PASS_THROUGH and step.reads and step.defines:
                source, result = step.reads[0], step.defines[0]
                if (source in renamed or source not in made) and self._unchanged(step):
                    renamed[result] = renamed.get(source, source)
        return renamed

    def _unchanged(self, step: Step) -> bool:
        before, after = self._flow.spec(step.reads[0]), self._flow.spec(step.defines[0])
        alike = (before.dtype, before.device, before.stride) == (
            after.dtype,
            after.device,
            after.stride,
        )
        acts = step.node.argument("train") or step.node.argument("copy")
        return alike and not acts and step.node.op != "detach"

    def _is_carried(self, name: str, call: Call) -> bool:
        """Whether the value is the input of a loop body that lies inside the call."""
        value = self._flow.values[name]
        return value.step is None and value.scope not in call.steps[-1].scope.lineage()

    def _signature(self, call: Call) -> ModuleSignature | None:
        count = call.frame.number
        return self._program.modules.get(f"{call.path}@{count}" if count else call.path)

    def _recorded(self, operands: tuple[Operand, ...]) -> Side | None:
        names = self._flow.root.names
        tensors = [ref.name for ref in operands if type(ref) is Ref and ref.kind == "tensor"]
        if tensors and all(name in names for name in tensors):
            return Side(tuple(names[name] for name in tensors), False)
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
        """A write to part of a tensor, or to one from outside, isn't made for its result."""
        if not is_in_place(step.node) or not step.reads:
            return not self._returned.isdisjoint(step.defines)
        maker = self._flow.values[step.reads[0]].step
        if maker is None or maker.index < call.steps[0].index:
            return step.reads[0] in self.derived
        return bool(alias_sources(maker)) and not is_in_place(maker.node)

    def _by_use(self, call: Call) -> Side:
        values = self._escaping(call)
        if len(values) > 1:
            renamed = self.renamed(call)
            values = [name for name in values if name not in renamed] or values
            values.sort(key=lambda name: self._is_written_input(name, call))
        unused = self._unused(call)
        if values:
            values += [name for name in unused if is_inexact(self._flow.spec(name).dtype)]
            return Side(tuple(values), len(values) > 1)
        if values := unused or self._unused(call, anywhere=True):
            return Side(tuple(values), len(values) > 1)
        # Nothing new leaves the call. If it wrote to an input, it probably returned that.
        memory = self._program.calls.memory
        inside = {step.index for step in call.steps}
        written = [v for v in self.inputs(call).values if inside.intersection(memory.writers(v))]
        made = [name for step in call.steps for name in step.defines if self._flow.is_tensor(name)]
        return Side(tuple(written or made[-1:]), True)

    def _is_written_input(self, name: str, call: Call) -> bool:
        step = self._flow.values[name].step
        while step and step.index >= call.steps[0].index:
            if not (is_in_place(step.node) and step.reads):
                return False
            step = self._flow.values[step.reads[0]].step
        return True

    def _by_class(self, call: Call) -> Side | None:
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
                return Side(tuple(made), True)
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
        return Side(tuple(ordered), ranks != list(range(len(ranks)))) if ordered else None

    def _may_be_several(self, call: Call) -> bool:
        """Before torch 2.6, a module called twice in a row leaves one run of nodes."""
        if self._program.origin.schema >= (8, 0):
            return False
        owners = self._program.calls.owners
        places = [(step.node.target, owners[step.index].path) for step in call.steps]
        periods = (size for size in range(1, len(places) // 2 + 1) if len(places) % size == 0)
        return any(places[size:] == places[:-size] for size in periods)
