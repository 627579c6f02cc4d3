"""Exports and edits one generated model, and holds each result to eager PyTorch.

The oracle calls a program three times running, on values and sizes that the verb never saw.
"""

import copy
import dataclasses
import importlib.util
import io
import random
import warnings

import torch
from torch import nn
from torch.export import Dim

import pt2kit
from tests.deliver.common import decibels
from tests.differential.eager import plain_cond, same, tensors
from tests.differential.generator import WIDTH, generate
from tests.files import saved
from tests.models import Lambda

ROWS = {"x": {0: Dim.AUTO}, "mask": {0: Dim.AUTO}}
# A lossy edit is wrong below these. A norm applied twice or an overflow is near 0 dB.
HALF_DECIBELS, INT8_DECIBELS = 20, 10


class NotApplicable(Exception):
    """The verb has nothing to do on this model, or stock torch has no right program of it."""


def try_seed(seed, folder, tally):
    case = generate(seed, folder, for_edits=True)
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        subject = Subject(case)
        for verb in VERBS:
            try:
                problem = verb(subject)
                outcome = "wrong" if problem else "right"
            except NotApplicable:
                continue
            except pt2kit.Error:
                outcome = "refused"
            except Exception as error:
                outcome, problem = "wrong", f"crashed: {error!r}"
            tally.counts[verb.__name__, outcome] += 1
            if outcome == "wrong":
                tally.wrong.append((verb.__name__, seed, problem[:200]))


class Subject:
    def __init__(self, case):
        self.case, self.model = case, case.model
        self.rows, self.length, _ = case.shape
        self.draw = random.Random(case.seed)
        self.sample = self.inputs(self.rows, self.length, 0, is_padded=False)
        self._programs = {}

    def inputs(self, rows, length, seed, *, is_padded=True):
        generator = torch.Generator().manual_seed(self.case.seed * 1000 + seed)
        real = torch.randint(1, length + 1, (rows, 1), generator=generator)
        mask = torch.arange(length) < (real if is_padded else torch.full_like(real, length))
        return torch.randn(rows, length, WIDTH, generator=generator), mask.long()

    def program(self, *, is_dynamic):
        """What stock torch exports, if that is right."""
        if is_dynamic not in self._programs:
            self._programs[is_dynamic] = self._exported(ROWS if is_dynamic else None)
        if self._programs[is_dynamic] is None:
            raise NotApplicable
        return self._programs[is_dynamic]

    def _exported(self, sizes):
        if "self.peak" in self.case.source:  # Stock export forgets it, which a few calls can miss.
            return None
        try:
            exported = torch.export.export(
                copy.deepcopy(self.model), self.sample, dynamic_shapes=sizes
            )
            program = pt2kit.load(saved(exported))
            if self.problem(program, self.batches(program)):
                return None
        except Exception:
            return None
        pt2kit.save(program, file := io.BytesIO(), strip=not self.case.shows_source)
        bare = pt2kit.load(file.getvalue())
        # Only the source lines go, since the edits measure on the samples.
        return dataclasses.replace(bare, read_samples=program.read_samples)

    def batches(self, program):
        """Three sizes, if the program's batch is dynamic."""
        is_fixed = isinstance(program.inputs[0].spec.shape[0], int)
        return [(rows, self.length) for rows in ([self.rows] * 3 if is_fixed else (7, 1, 5))]

    def problem(self, program, shapes, *, model=None, least_decibels=None):
        module, model = pt2kit.to_module(program), copy.deepcopy(model or self.model)
        dtype = getattr(torch, program.inputs[0].spec.dtype)
        results = []
        for seed, shape in enumerate(shapes, 1):
            x, mask = self.inputs(*shape, seed)
            actual = module(x.to(dtype, copy=True), mask)
            with plain_cond():
                expected = model(x, mask)
            if least_decibels is None and not same(actual, expected):
                return f"call {seed} differs, at {shape}"
            pairs = zip(tensors(expected), tensors(actual), strict=True)
            results += [torch.stack([a.flatten(), b.float().flatten()]) for a, b in pairs]
        found = decibels(*torch.cat(results, 1))
        return f"{found:.1f} dB" if least_decibels and not found >= least_decibels else ""


def export(subject):
    sizes = ROWS if subject.rows > 1 else None
    model = copy.deepcopy(subject.model)
    program = pt2kit.export(model, subject.sample, dynamic_shapes=sizes, fix=True)
    return subject.problem(program, subject.batches(program))


def resize_batch(subject):
    program = pt2kit.resize(subject.program(is_dynamic=False), {"x:0": (1, 16)})
    return subject.problem(program, [(rows, subject.length) for rows in (11, 1, 6)])


def resize_length(subject):
    program = pt2kit.resize(subject.program(is_dynamic=False), {"x:1": (2, subject.length)})
    return subject.problem(program, [(subject.rows, length) for length in (4, 3, 5)])


def any_batch(subject):
    program, args = subject.program(is_dynamic=False), subject.inputs(7, subject.length, 1)
    actual = pt2kit.run(program, args, any_batch=True)
    with plain_cond():
        return "" if same(actual, copy.deepcopy(subject.model)(*args)) else "it differs"


def cast(subject):
    program = pt2kit.cast(subject.program(is_dynamic=True), torch.float16)
    return subject.problem(program, subject.batches(program), least_decibels=HALF_DECIBELS)


def quantize(subject):
    program = subject.program(is_dynamic=True)
    if not any(len(weight.spec.shape) > 1 for weight in program.weights.values()):
        raise NotApplicable
    x, mask = subject.inputs(192, subject.length, 9)
    small = pt2kit.quantize(program, {"x": x, "mask": mask})
    return subject.problem(small, subject.batches(small) * 2, least_decibels=INT8_DECIBELS)


def doubled_alone(x):
    return x * 2 if x.shape[0] == 1 else x.tanh()


REPLACEMENTS = (
    lambda: nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, WIDTH)),
    lambda: nn.LayerNorm(WIDTH),
    lambda: Lambda(lambda _, x: x / x.shape[0]),
    lambda: Lambda(lambda _, x: doubled_alone(x)),
)


def rewrite(subject):
    program = subject.program(is_dynamic=True)
    kinds = nn.Linear | nn.LayerNorm | nn.Tanh | nn.GELU
    modules = subject.model.named_modules()
    paths = [path for path, own in modules if isinstance(own, kinds) and "attention" not in path]
    if not paths:
        raise NotApplicable
    path, new = subject.draw.choice(paths), subject.draw.choice(REPLACEMENTS)()
    edited, changed = pt2kit.rewrite(program, path, new), copy.deepcopy(subject.model)
    changed.set_submodule(path, new.eval())
    return subject.problem(edited, subject.batches(edited), model=changed)


VERBS = (export, resize_batch, resize_length, any_batch, cast, rewrite)
if importlib.util.find_spec("executorch") and importlib.util.find_spec("torchao"):
    VERBS += (quantize,)
