"""Writes the source of a small model from a seed.

Every activation has one shape, so any statement can follow any other. Models are real source
files, since export quotes their lines. Some seeds hide the source, as a stripped file does.
"""

import importlib.util
import random
import sys
from dataclasses import dataclass, field

import torch

WIDTH = 4
MODES = ("plain", "plain", "strict", "decomposed")
HEADER = "import torch\nfrom torch import nn\n"
LINEAR = f"nn.Linear({WIDTH}, {WIDTH})"
CONV = f"nn.Conv1d({WIDTH}, {WIDTH}, 1)"
LAYERS = (
    LINEAR,
    LINEAR,
    f"nn.LayerNorm({WIDTH})",
    "nn.Tanh()",
    "nn.GELU()",
    "nn.LeakyReLU(0.3, inplace=True)",
    "nn.Dropout()",
    "nn.Identity()",
)
MEMBERS = {
    "linear": f"self.linear = {LINEAR}",
    "other": f"self.other = {LINEAR}",
    "total": f"self.register_buffer('total', torch.zeros({WIDTH}))",
    "attention": f"self.attention = nn.MultiheadAttention({WIDTH}, 2)",
    "conv": f"self.conv = {CONV}",
    "normed": f"self.normed = nn.utils.parametrizations.weight_norm({CONV})",
    "scaler": f"self.scaler = nn.BatchNorm1d({WIDTH}); self.scaler.running_var.fill_(9)",
    "places": f"self.places = nn.Parameter(torch.randn(16, {WIDTH}))",
    "calls": "self.calls = 0",
    "peak": "self.peak = torch.tensor(0.1)",
    "past": "self.past = []",
}
# Each has the lines of a `forward`. It gets those of MEMBERS that it names.
ONE_TO_ONE = {
    "Bump": ["x[..., :2] += 1", "return x"],
    "Halve": ["x.mul_(0.5)", "return x"],
    "Consume": ["x.mul_(0.5)", "return x.sin()"],
    "ViewWrite": ["h = self.linear(x)", "h[..., 1:].mul_(2)", "return h"],
    "Average": ["self.total.mul_(0.9).add_(x.detach().mean((0, 1)))", "return x"],
    "Count": ["self.total.add_(1)", "return x * self.total.cos()"],
    "Peek": ["x.abs().amax()", "return x"],
    "Upcast": ["h = x.float()", "return (h * torch.rsqrt(h.square() + 1)).to(x.dtype)"],
    "TimeFirst": ["h = self.linear(x.transpose(0, 1))", "return h.cumsum(0).transpose(0, 1)"],
    "Attend": [
        "h = x.transpose(0, 1)",
        "h, _ = self.attention(h, h, h)",
        "return h.transpose(0, 1)",
    ],
    "MixRows": ["return x - x.mean(0)"],
    "Branch": ["return torch.cond(x.sum() > 0, lambda t: self.linear(t), lambda t: t.cos(), (x,))"],
}
# What an export or an edit can get wrong. Only the models for those draw from these.
FOR_EDITS = {
    "ConvNorm": ["return self.scaler(self.conv(x.mT)).mT"],
    "LinearNorm": ["return self.scaler(self.linear(x.flatten(0, 1))).view_as(x)"],
    "NormSkip": ["h = self.conv(x.mT)", "return (self.scaler(h) + h).mT"],
    "WeightNorm": ["return self.scaler(self.normed(x.mT)).mT"],
    "LargeWrite": ["h = self.linear(x)", "h[..., :2].mul_(9)", "return self.other(h) / 5"],
    "FirstRow": ["return x - x[:1].sin()"],
    "FirstRows": ["return x + x[:2].mean(0)"],
    "FirstToken": ["return x + x[:, :1]"],
    "LastToken": ["return x + x[:, -1:]"],
    "Swap": ["return torch.cat([x[..., 2:], -x[..., :2]], -1)"],
    "PerRow": ["return x / len(x)"],
    "RootOfRows": ["rows = x.shape[0]", "return x * rows**-0.5"],
    "OneLess": ["others = len(x) - 1", "return x + others"],
    "RowNumber": ["return x + torch.arange(len(x))[:, None, None]"],
    "PerToken": ["return x.cumsum(1) / x.shape[1]"],
    "Position": ["return x + torch.arange(x.size(1))[:, None] / 4"],
    "Fraction": ["return x + torch.linspace(0, 1, x.size(1))[:, None]"],
    "Table": ["return x + self.places[: x.shape[1]]"],
    "PerWidth": ["return x / x.size(-1) ** 0.5"],
    "Heads": ["rows, length, _ = x.shape", "h = x.reshape(rows * length, 2, 2).softmax(-1)",
              "return h.view(rows, length, -1)"],
    "SizedArm": ["test = self.places.sum() > 0",
                 "return torch.cond(test, lambda t: t.sin(), lambda t: t / len(t), (x,))"],
    "Counter": ["self.calls += 1", "return x + self.calls / 8"],
    "Peak": ["self.peak = self.peak.maximum(x.detach().abs().max())", "return x / self.peak"],
    "Past": ["self.past.append(x.detach().mean())", "return x + self.past[0]"],
    "IfPositive": ["if x.sum() > 0:", "    return x.sin()", "return x.cos()"],
    "ByNumber": ["return x / (1 + x.abs().max().item())"],
}  # fmt: skip
# Statements of a root that also takes a padding mask.
MASKED_STATEMENTS = (
    ["{out} = {a} * mask[..., None]"],
    ["{out} = {a}.masked_fill(mask[..., None] == 0, -1e9).softmax(1) + {a}"],
    ["{out} = ({a} + (1.0 - mask[..., None]) * -1e9).softmax(1) + {a}"],
    ["{out} = {a} + ({a} * mask[..., None]).sum(1, True) / mask.sum(1)[:, None, None]"],
    ["{out} = {a} + ({a} * mask[..., None]).sum(1, True) / mask.shape[1]"],
)
TWO_TO_ONE = {
    "Blend": ["return x * 0.5 + y.sin()"],
    "Reversed": ["return y.cos() - x"],
    "ByType": ["return y.cos().to(x.dtype)"],
    "ByShape": ["size = x.shape[-1]", "return y + torch.arange(size)"],
}
ONE_TO_TWO = {
    "Pair": ["return x.sin(), self.linear(x)"],
    "Chain": ["h = self.linear(x)", "return h, self.other(h)"],
    "Beside": ["return x, self.linear(x)"],
    "Backbone": ["h = self.linear(x)", "return h, self.other(h.mean(1, keepdim=True))"],
}
# `a` and `b` are variables that exist, `out` is a new one, and `f` is the module.
CALLS = (
    ["{out} = {f}({a})"],
    ["{out} = {f}({a})"],
    ["{out} = {f}({a} * 0.5)"],
    ["{out} = {a} + {f}({a})"],
    ["{out} = {a}.cos()", "{out} = {f}({out})"],
    ["{out} = {a}.cos()", "{f}({out})"],
)
CALLS_ON_A_VIEW = (["{out} = {a} + 1", "{out} = {f}({out}[:, :1]) + {out}"],)
CALLS_WITH_TWO = (
    ["{out} = {f}({a}, {b}.sin())"],
    ["{out} = {f}({a}, y={b} * 2)"],
    ["{out} = {f}(self.query, {a}) + {b}"],
    ["{out} = {f}({a}, self.query) + {b}"],
    ["{out} = {f}(self.query * 2, {a}) + {b}"],
)
CALLS_FOR_TWO = (
    ["first, second = {f}({a})", "{out} = first + second"],
    ["first, second = {f}({a})", "{out} = second.sin() - first"],
    ["_, second = {f}({a})", "{out} = second + {b}"],
    ["{out} = {f}({a})[0] * 2"],
    ["{out} = {f}({a})[1] + {b}"],
    ["both = {f}({a})", "{out} = both[1] + {b}"],
    ["both = {f}({a})", "last = both[-1]", "{out} = last + {b}"],
)
PLAIN_STATEMENTS = (["{out} = {a} * {b}.tanh()"], ["{out} = {a} + 1", "{out}[:, 0].add_(1)"])


@dataclass
class Case:
    seed: int
    source: str
    mode: str
    shows_source: bool
    shape: tuple[int, int, int]
    model: torch.nn.Module = field(repr=False)

    def inputs(self, rows=None, seed=0):
        generator = torch.Generator().manual_seed(self.seed * 7 + seed)
        return torch.randn((rows or self.shape[0], *self.shape[1:]), generator=generator)


def generate(seed, folder, *, for_edits=False):
    """The seed's model, in eval mode. Its source is written into the folder.

    A model `for_edits` also takes a mask.
    """
    draw = random.Random(seed)
    mode, shows_source = draw.choice(MODES), draw.random() < 0.8
    shape = (draw.choice((1, 2, 2, 3)), draw.choice((2, 3)), WIDTH)
    if for_edits:
        shape = (draw.choice((1, 1, 2, 3, 4)), draw.choice((6, 7)), WIDTH)
    writer = _Writer(draw, for_edits)
    root = writer.block(depth=0)
    source = "\n\n".join([HEADER, *writer.classes])
    name = f"differential_{'edited' if for_edits else 'model'}_{seed}"
    path = folder / f"{name}.py"
    path.write_text(source)
    specification = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    torch.manual_seed(seed)
    return Case(seed, source, mode, shows_source, shape, getattr(module, root)().eval())


class _Writer:
    def __init__(self, draw, for_edits):
        self.classes = []
        self._draw = draw
        self._for_edits = for_edits

    def block(self, depth):
        """Write a class that calls a few modules, and give its name."""
        draw = self._draw
        members, lines, variables = [], [], ["x"]
        reusable, linears = [], []
        takes_mask = self._for_edits and depth == 0
        if takes_mask or (depth == 0 and draw.random() < 0.9):  # Or else it may write to its input.
            lines, variables = ["h = x * 2"], ["h"]
        for number in range(draw.randint(2, 4) if depth == 0 else draw.randint(1, 2)):
            name = f"self.m{number}"
            if reusable and draw.random() < 0.25:
                name, templates = draw.choice(reusable)
            elif takes_mask and draw.random() < 0.2:
                templates = MASKED_STATEMENTS
            elif draw.random() < 0.1:
                templates = PLAIN_STATEMENTS
            else:
                constructor, templates = self._module(depth)
                members.append(f"{name} = {constructor}")
                reusable.append((name, templates))
                if constructor == LINEAR:
                    members += [f"{name}.weight = {other}.weight" for other in linears[:1]]
                    linears.append(name)
            names = {"a": variables[-1], "b": draw.choice(variables), "out": f"v{number}"}
            lines += [line.format(f=name, **names) for line in draw.choice(templates)]
            variables.append(names["out"])
        results = [variables[-1], f"{variables[-1]} + {draw.choice(variables)}"]
        if depth == 0:
            results.append(f"{variables[-1]}, {draw.choice(variables)}.sin()")
        lines.append(f"return {draw.choice(results)}")
        if any("self.query" in line for line in lines):
            members.append(f"self.query = nn.Parameter(torch.randn({WIDTH}))")
        return self._class("Block", members, "x, mask" if takes_mask else "x", lines)

    def _module(self, depth):
        """An expression that makes a module, and the statements that can call it."""
        if self._for_edits and self._draw.random() < 0.5:
            return self._from_table(FOR_EDITS, "x"), CALLS
        kind = self._draw.random()
        if kind < 0.15:
            return self._from_table(TWO_TO_ONE, "x, y"), CALLS_WITH_TWO
        if kind < 0.3:
            return self._from_table(ONE_TO_TWO, "x"), CALLS_FOR_TWO
        return self._one_to_one(depth), CALLS + CALLS_ON_A_VIEW

    def _one_to_one(self, depth):
        kind = self._draw.random()
        if kind < 0.2 and depth < 2:
            return f"{self.block(depth + 1)}()"
        if kind < 0.35 and depth < 2:
            return f"nn.Sequential({self._one_to_one(depth + 1)}, {self._one_to_one(depth + 1)})"
        if kind < 0.65:
            return self._draw.choice(LAYERS)
        return self._from_table(ONE_TO_ONE, "x")

    def _from_table(self, table, arguments):
        name = self._draw.choice(list(table))
        code = "\n".join(table[name])
        members = [line for member, line in MEMBERS.items() if f"self.{member}" in code]
        return f"{self._class(name, members, arguments, table[name])}()"

    def _class(self, name, members, arguments, lines):
        name = f"{name}{len(self.classes)}"
        text = [
            f"class {name}(nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
        ]
        text += [f"        {member}" for member in members]
        text += ["", f"    def forward(self, {arguments}):", *(f"        {line}" for line in lines)]
        self.classes.append("\n".join(text) + "\n")
        return name
