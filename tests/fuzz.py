"""Coverage-guided fuzzing of each parser: `python -m tests.fuzz NAME SECONDS`. Needs atheris."""

import contextlib
import io
import sys
import tempfile
import zipfile
from pathlib import Path

ARCHIVES = Path(__file__).parent / "samples" / "archives"


def tolerant(function):
    def call(data):
        from pt2kit import Error

        with contextlib.suppress(Error):
            function(data)

    return call


def explore(program):
    import pt2kit
    from pt2kit._ir.select.selection import select
    from pt2kit._ir.sizes.constraints import Constraints

    repr(program), program.signature
    select(program, ["**#*", "%*"])
    Constraints.of(program).solve()
    program.read_samples()
    repr(pt2kit.inspect(program)), repr(pt2kit.inspect(program, graph=True, weights=True))
    pt2kit.shapes(program, dims={})


@tolerant
def read_everything(data):
    import pt2kit

    repr(pt2kit.audit(data))
    explore(pt2kit.load(data))


@tolerant
def program_json(data):
    from pt2kit._archive.decode_program import decode_program
    from pt2kit._ir.program import Origin

    explore(decode_program("model", data, _weights, lambda _: None, Origin()))


def _weights():
    from pt2kit._ir.spec import Spec
    from pt2kit._ir.weights import BytesStorage, Weight

    names = [
        f"{m}.{p}" for m in ("first", "second", "norm", "qkv", "proj") for p in ("weight", "bias")
    ]
    return {name: Weight(Spec(kind="object"), BytesStorage()) for name in (*names, "weight")}


@tolerant
def pickled(data):
    from pt2kit._archive.torch_save import SavedFile, read_samples
    from pt2kit._ir.tree import LEAF, dict_of, tuple_of
    from pt2kit._ir.weights import BytesStorage

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a/data.pkl", data)
        for key in range(9):
            archive.writestr(f"a/data/{key}", bytes(600))
    storage = BytesStorage(buffer.getvalue())
    tolerant(lambda _: SavedFile(storage).entries())(None)
    read_samples(storage, tuple_of(tuple_of(LEAF, LEAF), dict_of({"mask": LEAF})))


@tolerant
def expression(data):
    from pt2kit._ir.sizes.expressions import parse
    from pt2kit._ir.sizes.symbolic import substitute

    term = parse(data.decode(errors="replace"))
    str(term), substitute(term, lambda _: 7)


@tolerant
def selector(data):
    from pt2kit._ir.select.addresses import canonical, parse_selector

    parse_selector(canonical(data.decode(errors="replace"))).matches("layers.0.attn")


def _members(pattern, suffix):
    archives = map(zipfile.ZipFile, ARCHIVES.glob(pattern))
    return [a.read(name) for a in archives for name in a.namelist() if name.endswith(suffix)]


def _pickles():
    files = map(zipfile.ZipFile, map(io.BytesIO, _members("torch-2.[58]/[td]*.pt2", ".pt")))
    return [file.read(name) for file in files for name in file.namelist() if name.endswith(".pkl")]


PARSERS = {
    "zip": (read_everything, lambda: [p.read_bytes() for p in ARCHIVES.glob("*/stateful.pt2")]),
    "json": (
        program_json,
        lambda: _members("torch-2.[61]*/[cu][on]*d.pt2", ("program.json", "/model.json")),
    ),
    "pickle": (pickled, _pickles),
    "expression": (
        expression,
        lambda: [
            b"Add(Mul(Integer(2), Symbol('s0', positive=True)), FloorDiv(s1, Float('1.5')))",
            b"math.trunc(L['x'][0].size()[0] ** 2 % 3) >= max(1, -s0) and not L['n'].a << 1",
            b"Piecewise((RoundDecimal(1.5, s0), Eq(s0, 2)), (Max(1, 2), true))",
        ],
    ),
    "selector": (selector, lambda: [rb"**.a\#b.*@1#in0", b"type:Lin*#probs", b"%add", b"depth:2"]),
}

if __name__ == "__main__":
    import atheris

    target, seeds = PARSERS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus, atheris.instrument_imports(include=["pt2kit"]):
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
            target(seed)
        atheris.Setup(
            [sys.argv[0], corpus, f"-max_total_time={sys.argv[2]}", "-timeout=20"], target
        )
        atheris.Fuzz()
