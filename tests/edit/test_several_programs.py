"""Every verb covers all the programs of an archive, and an edit of one keeps the others."""

import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pt2kit
from pt2kit.errors import NotFoundError
from tests.judge.backends.setups import need
from tests.models import Lambda, randn

WIDTH = 128
X = randn(2, WIDTH)


class Half(nn.Module):
    def __init__(self, shared, own):
        super().__init__()
        self.shared, self.own = shared, own
        self.add_module(own, nn.Linear(WIDTH, 4))

    def forward(self, x):
        return getattr(self, self.own)(self.shared(x).relu())


@pytest.fixture
def halves(pt2):
    """The eager models of both.pt2, which has an extra file."""
    shared = nn.Linear(WIDTH, WIDTH)
    models = {"model": Half(shared, "head"), "encoder": Half(shared, "pool")}
    programs = {name: torch.export.export(model, (X,)) for name, model in models.items()}
    torch.export.save(programs["model"], "one.pt2", extra_files={"notes.txt": "kept"})
    pt2kit.save(programs | {"model": "one.pt2"}, "both.pt2")
    Path("change.py").write_text("def same(x):\n    return x.clamp(min=0)\n")
    return models


EDITS = {
    "rename": ["x=given"],
    "expose": ["shared"],
    "extract": ["shared"],
    "decompose": [],
    "rewrite": ["op:relu=change.py:same"],
    "resize": ["--dim", "x:0=1..8"],
    "cast": ["--dtype", "float16"],
    "quantize": ["--dynamic"],
}


@pytest.mark.parametrize("picked", [None, "encoder"])
@pytest.mark.parametrize("verb", EDITS)
def test_an_edit_writes_every_program(pt2, halves, verb, picked):
    if verb == "quantize":
        need("xnnpack")
    choice = ["--program", picked] if picked else []
    report = pt2("edit", verb, "both.pt2", *EDITS[verb], *choice, "-o", "out.pt2", "--json")
    edited = {report["program"], *(other["program"] for other in report["others"])}
    assert edited == ({picked} if picked else halves.keys())
    assert {change.program for change in pt2kit.diff("both.pt2", "out.pt2").changes} == edited
    for name, program in pt2kit.load_all("out.pt2").items():
        model = halves[name].shared if verb == "extract" and name in edited else halves[name]
        output = pt2kit.run(program, X.half() if verb == "cast" and name in edited else X)
        output = output[0] if isinstance(output, tuple) else output
        assert_close(output.float(), model(X), atol=0.03, rtol=0)
    with zipfile.ZipFile("out.pt2") as archive:
        assert archive.read("archive/extra/notes.txt") == b"kept"
        large = [m for m in archive.infolist() if "/weights/" in m.filename and m.file_size > 9000]
    assert len(large) == (2 if picked and verb in ("cast", "quantize") else 1)


def test_a_name_may_belong_to_one_program_but_must_belong_to_some(halves):
    half = pt2kit.cast("both.pt2", "bfloat16", keep=["head", "pool"])
    assert half["model"].weights["head.weight"].spec.dtype == "float32"
    assert half["encoder"].weights["pool.weight"].spec.dtype == "float32"
    exposed = pt2kit.expose("both.pt2", "pool")
    assert [len(program.outputs) for program in exposed.values()] in ([1, 2], [2, 1])
    with pytest.raises(NotFoundError, match="missing"):
        pt2kit.expose("both.pt2", ["pool", "missing"])
    with pytest.raises(NotFoundError, match="no program 'decoder'"):
        pt2kit.decompose("both.pt2", name="decoder")


def test_saving_and_swapping_weights_keep_every_program(halves):
    pt2kit.save("both.pt2", "stripped.pt2", strip=True)
    new = {"shared.bias": torch.ones(WIDTH), "pool.bias": torch.ones(4)}
    for name, program in pt2kit.with_weights("stripped.pt2", new).items():
        halves[name].load_state_dict(new, strict=False)
        assert_close(pt2kit.run(program, X), halves[name](X))


def test_diff_inspect_shapes_and_view_cover_every_program(pt2, halves):
    changed = pt2kit.with_weights("both.pt2", {"pool.bias": torch.ones(4)})
    pt2kit.save(changed, "other.pt2")
    assert "encoder: pool" in pt2("diff", "both.pt2", "other.pt2", "--html", "d.html", status=1)
    assert "No differences" in pt2("diff", "both.pt2", "other.pt2", "--program", "model")
    assert "- encoder" in pt2("diff", "both.pt2", "one.pt2", status=1)
    for verb in (["inspect"], ["shapes", "--select", "*"]):
        assert all(word in pt2(*verb, "both.pt2") for word in ("head", "pool"))
        assert "pool" not in pt2(*verb, "both.pt2", "--program", "model")
    assert pt2kit.inspect("both.pt2", select="pool").name == "encoder"
    pt2("view", "both.pt2", "-o", "page.html")
    assert Path("page.encoder.html").exists()


def test_state_that_the_programs_share_is_still_shared_after_a_cast():
    total, layer = torch.zeros(4), nn.Linear(4, 4)
    write = Lambda(lambda m, x: m.total.add_(m.layer(x).sum(0)) * 1, total=total, layer=layer)
    read = Lambda(lambda m, x: x + m.total, total=total)
    x = randn(2, 4)
    programs = {
        name: torch.export.export(model, (x,)) for name, model in (("write", write), ("read", read))
    }
    both = pt2kit.to_module(pt2kit.cast(programs, "float16"))
    both.write(x.half())
    assert_close(both.read(x.half()).float(), x + layer(x).sum(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("picked", [None, "encoder", "model"])
def test_an_encoder_still_feeds_its_decoder_after_a_cast(picked):
    encoder = Lambda(lambda m, x: {"input": m.layer(x).float()}, layer=nn.Linear(4, 4))
    decoder, x = nn.Linear(4, 2), randn(2, 4)
    models = {"encoder": encoder, "model": decoder}
    programs = {name: torch.export.export(model, (x,)) for name, model in models.items()}
    half = pt2kit.cast(programs, "float16", name=picked)
    states = pt2kit.run(half["encoder"], x if picked == "model" else x.half())
    actual = pt2kit.run(half["model"], (), states).float()
    assert_close(actual, decoder(encoder(x)["input"]), atol=0.01, rtol=0)
