"""Runs each verb on one generated model, and sorts what it gives against eager PyTorch."""

import copy
import io
import random
import re
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

import pt2kit
from tests.differential import eager
from tests.differential.eager import same, tensors
from tests.differential.generator import generate
from tests.differential.hints import hints_at_another_result
from tests.files import saved, written

# How many addresses of a model each of the costlier verbs is tried on.
PATCHES, EXTRACTS = 6, 2
ROWS_MIX = "rows affect each other|depends on the others"


@dataclass
class Tally:
    """`counts` is by verb and outcome. `wrong` describes each unmarked wrong result or crash."""

    counts: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)

    def total(self, outcome):
        return sum(count for (_, own), count in self.counts.items() if own == outcome)


def try_seed(seed, folder, tally):
    case = generate(seed, folder)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exported = _exported(case)
        except Exception:
            tally.counts["stock export", "refused"] += 1
            return
        Trial(case, exported, folder, tally).run_all()


def _exported(case):
    """Raises if stock torch can't export the model, or gets it wrong."""
    if case.mode == "strict":
        torch.compiler.reset()
    model = copy.deepcopy(case.model)
    exported = torch.export.export(model, (case.inputs(),), strict=case.mode == "strict")
    if case.mode == "decomposed":
        exported = exported.run_decompositions()
    x = case.inputs(seed=1)
    assert same(copy.deepcopy(exported.module())(x.clone()), eager.run(case.model, x))
    if not case.shows_source:
        for module in exported.graph_module.modules():
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
    return exported


@contextmanager
def _marks(pattern="ambiguous"):
    """The warnings that say that something is a guess, once the block has ended."""
    marks = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield marks
    marks += [str(own.message) for own in caught if re.search(pattern, str(own.message))]


class Trial:
    def __init__(self, case, exported, folder, tally):
        self.case, self.exported, self.folder, self.tally = case, exported, folder, tally
        self.model, self.x = case.model, case.inputs(seed=1)
        self.program = pt2kit.load(saved(exported))
        self.truth = eager.observe(self.model, self.x)
        self.draw = random.Random(case.seed)
        self.addresses = []  # those that capture knows and eager has
        self.unhinted = set()
        self.verb = ""

    def run_all(self):
        for verb in VERBS:
            self.verb = verb.__name__
            with self.attempt():
                verb(self)

    @contextmanager
    def attempt(self, what=""):
        try:
            yield
        except pt2kit.Error as error:
            if self.verb in MAY_REFUSE:
                self.count("refused")
            else:
                self.count("wrong", f"{what} refused: {error}")
        except Exception as error:
            self.count("wrong", f"{what} crashed: {error!r}")

    def count(self, outcome, what=""):
        self.tally.counts[self.verb, outcome] += 1
        if outcome == "wrong":
            self.tally.wrong.append((self.verb, self.case.seed, what.strip()[:200]))

    def judge(self, is_right, what="", is_marked=False):
        if is_marked:
            self.count("marked")
        elif is_right:
            self.count("right")
        else:
            self.count("unhinted" if what in self.unhinted else "wrong", what)

    def sample(self, addresses, count):
        return self.draw.sample(addresses, min(count, len(addresses)))

    @property
    def outputs(self):
        return [address for address in self.addresses if "#" not in address]

    def selectors(self):
        """Every address that capture knows."""
        return [_exact(address) for address in self.addresses]


def _exact(address):
    """A selector for that call alone."""
    call, mark, suffix = address.partition("#")
    return address if "@" in call else f"{call}@0{mark}{suffix}"


def run(trial):
    before = trial.x.clone()
    trial.judge(same(pt2kit.run(trial.program, (trial.x,)), trial.truth.output), "output")
    trial.judge(torch.equal(trial.x, before), "the caller's input")


def capture(trial):
    program, truth = trial.program, trial.truth
    try:
        trace = pt2kit.capture(program, (trial.x,), select=["**", "**#in0"])
    except pt2kit.Error:  # No call shows an input.
        trace = pt2kit.capture(program, (trial.x,))
    trial.judge(same(trace.output, truth.output), "output")
    for address, tensor in trace.activations.items():
        is_right = address in truth.first and same(tensor, truth.first[address])
        later_results = truth.results.get(address, [])[1:]
        if not is_right and any(same(tensor, result) for result in later_results):
            has_hint = hints_at_another_result(trial.exported, address)
            trial.unhinted.update([] if has_hint else [address])
        trial.judge(is_right, address, address in trace.ambiguous)
        if address in truth.first:
            trial.addresses.append(address)


def gradients(trial):
    expected = eager.gradients(trial.model, trial.x, trial.truth)
    trace = pt2kit.capture(trial.program, (trial.x,), grad_of=eager.loss)
    for address in trial.outputs:
        found = trace.gradients[address]
        found = torch.zeros_like(trace.activations[address]) if found is None else found
        is_right = any(same(found, gradient) for gradient in expected[address])
        trial.judge(is_right, address, address in trace.ambiguous)


def patch(trial):
    for address in trial.sample(trial.addresses, PATCHES):
        with trial.attempt(address):
            replace = {_exact(address): eager.change}
            trace = pt2kit.capture(trial.program, (trial.x,), select=[], replace=replace)
            expected = eager.patched(trial.model, trial.x, address)
            # A patch on an input also reaches a result that is that input.
            call = address.removesuffix("#in0")
            what = call if call in trial.unhinted else address
            trial.judge(same(trace.output, expected), what, address in trace.ambiguous)


def to_module(trial):
    """Two calls in a row, so that buffers carry over, and then the same with idle hooks."""
    for is_hooked in (False, True):
        ours, theirs = pt2kit.to_module(trial.program), copy.deepcopy(trial.model)
        if is_hooked:
            eager.watch(ours, lambda *_: None)
        for _ in range(2):
            inputs = [trial.x.clone(), trial.x.clone()]
            with torch.no_grad(), eager.plain_cond():
                actual, expected = ours(inputs[0]), theirs(inputs[1])
            trial.judge(same((actual, inputs[0]), (expected, inputs[1])), f"hooked: {is_hooked}")
        state = ours.state_dict()
        trial.judge(all(same(state[k], v) for k, v in theirs.state_dict().items()), "state")


def hooks(trial):
    """A hook that changes one module's input or output on every call."""
    for address in trial.sample(trial.addresses, PATCHES):
        path = address.partition("#")[0].partition("@")[0]
        results = []
        with trial.attempt(address):
            with _marks() as marks, torch.no_grad(), eager.plain_cond():
                for model in (pt2kit.to_module(trial.program), copy.deepcopy(trial.model)):
                    module = model.get_submodule(path)
                    if "#" in address:
                        module.register_forward_pre_hook(lambda _, args: _first_changed(args))
                    else:
                        module.register_forward_hook(lambda _, __, out: _first_changed(out))
                    results.append(model(trial.x.clone()))
            same_module = (a for a in trial.unhinted if a.partition("@")[0] == path)
            is_marked = any("#" in address or _speaks_of_output(mark) for mark in marks)
            trial.judge(same(*results), next(same_module, address), is_marked)


def _speaks_of_output(mark):
    addresses = re.findall(r"'([\w.@#]+)'", mark)
    return any("#" not in address for address in addresses)


def _first_changed(value):
    if isinstance(value, tuple):
        return (eager.change(value[0]), *value[1:]) if value else value
    return eager.change(value)


def any_batch(trial):
    x = trial.case.inputs(rows=5, seed=2)
    truth = eager.observe(trial.model, x)
    with _marks(ROWS_MIX) as marks:
        output = pt2kit.run(trial.program, (x,), any_batch=True)
    trial.judge(same(output, truth.output), "run", bool(marks))
    with _marks(ROWS_MIX) as marks:
        trace = pt2kit.capture(trial.program, (x,), any_batch=True)
    trial.judge(same(trace.output, truth.output), "the output of a capture", bool(marks))
    for address in trace.activations.keys() & truth.first.keys():
        is_right = same(trace.activations[address], truth.first[address])
        trial.judge(is_right, address, bool(marks) or address in trace.ambiguous)
    module = eager.watch(pt2kit.to_module(trial.program, any_batch=True), lambda *_: None)
    with _marks(ROWS_MIX) as marks, torch.no_grad():
        output = module(x.clone())
    trial.judge(same(output, truth.output), "the output with idle hooks", bool(marks))


def extract(trial):
    """The part must give what the call gave, on the inputs that it came with."""
    for address in trial.sample(trial.outputs, EXTRACTS):
        with trial.attempt(address):
            with _marks() as marks:
                part = pt2kit.extract(trial.program, _exact(address), (trial.x,))
            first = tensors(pt2kit.run(part))[0]
            trial.judge(same(first, trial.truth.first[address]), address, bool(marks))


def expose(trial):
    if not trial.addresses:
        return
    with _marks() as marks:
        exposed = pt2kit.expose(trial.program, trial.selectors())
    output, inner = pt2kit.run(exposed, (trial.x,))
    trial.judge(same(output, trial.truth.output), "output")
    marked = _marked_by_capture(trial) if marks else ()
    for address in trial.addresses:
        trial.judge(same(inner[address], trial.truth.first[address]), address, address in marked)


def _marked_by_capture(trial):
    """A warning lists only the first few addresses."""
    return pt2kit.capture(trial.program, (trial.x,), select=trial.selectors()).ambiguous


def shapes(trial):
    for options in ({"args": (trial.x,)}, {"dims": {}}) if trial.addresses else ():
        with _marks() as marks:
            specs = pt2kit.shapes(trial.program, select=trial.selectors(), **options)
        marked = _marked_by_capture(trial) if marks else ()
        for address in trial.addresses:
            is_right = tuple(specs[address].shape) == trial.truth.first[address].shape
            trial.judge(is_right, address, address in marked)


def rename(trial):
    renamed = pt2kit.rename(trial.program, {"input:x": "image"})
    trial.judge(same(pt2kit.run(renamed, (), {"image": trial.x}), trial.truth.output), "output")


def save(trial):
    data = written(trial.program)
    trial.judge(same(pt2kit.run(pt2kit.load(data), (trial.x,)), trial.truth.output), "our load")
    stock = torch.export.load(io.BytesIO(data)).module()
    trial.judge(same(stock(trial.x.clone()), trial.truth.output), "stock load")


def to_exported(trial):
    module = pt2kit.to_exported(trial.program).module()
    trial.judge(same(module(trial.x.clone()), trial.truth.output), "output")


def diff(trial):
    trial.judge(pt2kit.diff(trial.program, written(trial.program)).ok, "a saved copy")
    if changed := _with_changed_weight(trial):
        state = trial.exported.state_dict
        original = dict(state)
        state.update(changed.state_dict(keep_vars=True))
        data = saved(trial.exported)
        state.update(original)
        trial.judge(not pt2kit.diff(trial.program, data).ok, "a changed weight")


def _with_changed_weight(trial):
    model = copy.deepcopy(trial.model)
    parameters = list(model.parameters())
    if parameters:
        parameters[-1].data[0] += 1
    return model if parameters else None


def compare(trial):
    """No blame for the model itself, and no pass for one whose output differs."""
    changed = _with_changed_weight(trial)
    with eager.plain_cond():
        for sides in ((trial.model, trial.program), (trial.program, trial.model)):
            result = pt2kit.compare(*sides, (trial.x,))
            trial.judge(result.ok, result.verdict)
        if changed and not same(eager.run(changed, trial.x), trial.truth.output):
            trial.judge(
                not pt2kit.compare(changed, trial.program, (trial.x,)).ok, "a missed change"
            )


def record(trial):
    """Each stored row must be what eager gives for that sample, in a batch of all of them."""
    if not trial.outputs:
        return
    x = trial.case.inputs(rows=5, seed=2)
    truth = eager.observe(trial.model, x)
    folder = trial.folder / f"store-{trial.case.seed}"
    address = trial.draw.choice(trial.outputs)
    with _marks(ROWS_MIX) as marks:
        store = pt2kit.record(trial.program, {"x": x}, folder, select=_exact(address))
    expected = truth.first.get(address)
    stored = torch.as_tensor(store[address][:])
    # A store puts the batch first, wherever the model has it.
    layouts = [] if expected is None else [expected.movedim(a, 0) for a in range(expected.dim())]
    if expected is not None:  # A tensor that depends on no input is stored once for each batch.
        layouts.append(expected.expand(len(stored), *expected.shape))
    is_marked = bool(marks) or address in _marked_by_capture(trial)
    trial.judge(any(same(stored, layout) for layout in layouts), address, is_marked)


def repeat(trial):
    """A call that is repeated takes shortcuts, which may change no bit."""
    cold = pt2kit.load(saved(trial.exported))
    for seed in range(1, 6):
        x = trial.case.inputs(seed=seed)
        output, trace = pt2kit.run(trial.program, x), pt2kit.capture(trial.program, x)
    trial.judge(same(output, eager.run(trial.model, x)), "output")
    for address, expected in pt2kit.capture(cold, x).activations.items():
        trial.judge(same(trace.activations[address], expected), address)


VERBS = (
    run,
    capture,
    repeat,
    gradients,
    patch,
    to_module,
    hooks,
    any_batch,
    extract,
    expose,
    shapes,
    rename,
    save,
    to_exported,
    diff,
    compare,
    record,
)
MAY_REFUSE = ("patch", "any_batch", "extract", "expose", "record")
