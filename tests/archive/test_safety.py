"""Nothing in a file is executed. Each payload would only create a marker file."""

import contextlib
import io
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import pt2kit
from pt2kit import _cli
from tests.files import ARCHIVES, altered, members, with_graph, zipped

SOURCE = ARCHIVES / "torch-2.13/dynamic.pt2"
CODE = "open('marker', 'w').close()"
COMMANDS = [
    "audit m.pt2",
    "inspect m.pt2 --graph --ops --weights",
    "shapes m.pt2 --dim x:0=2",
    "shapes m.pt2 --fake",
    "run m.pt2 --profile",
    "run m.pt2 --find-nan",
    "compare m.pt2 m.pt2",
    "diff m.pt2 m.pt2",
    "view m.pt2 -o page.html",
    "reduce m.pt2 -o out.pt2 --test absent-command{}",
    "pack m.pt2 -o out.pt2",
    "edit rename m.pt2 mask=keep -o out.pt2",
    "edit extract m.pt2 proj -o out.pt2",
    "edit expose m.pt2 proj -o out.pt2",
    "edit decompose m.pt2 -o out.pt2",
    "run m.pt2",
    "run m.pt2 --dim x:0=2",
    "capture m.pt2 --select %* --grad hidden",
]


class Payload:
    def __reduce__(self):
        return exec, (CODE,)


def torch_saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def replaced(old, new):
    contents = members(SOURCE)
    name = "dynamic/models/model.json"
    assert old.encode() in contents[name]
    return zipped(contents | {name: contents[name].replace(old.encode(), new.encode())})


def pickled_weight():
    def change(document):
        document["config"]["norm.weight"].update(use_pickle=True, path_name="payload")

    contents = members(altered(SOURCE, "weights_config.json", change))
    return zipped(contents | {"dynamic/data/weights/payload": torch_saved(Payload())})


def opaque_constant():
    entry = {
        "path_name": "opaque_obj_0",
        "is_param": False,
        "use_pickle": True,
        "tensor_meta": None,
    }
    contents = members(
        altered(SOURCE, "constants_config.json", lambda d: d["config"].update(c=entry))
    )
    return zipped(contents | {"dynamic/data/constants/opaque_obj_0": pickle.dumps(Payload())})


def calling(target, *arguments):
    inputs = [{"name": "", "arg": argument, "kind": 1} for argument in arguments]
    node = {"target": target, "inputs": inputs, "outputs": [], "metadata": {}}
    return with_graph(SOURCE, lambda graph: graph["nodes"].insert(0, node))


def importing():
    def change(document):
        signature = document["graph_module"]["module_call_graph"][0]["signature"]
        spec = json.loads(signature["out_spec"])
        context = {
            "default_factory_module": "planted",
            "default_factory_name": "x",
            "dict_context": ["hidden", "pooled"],
        }
        spec[1].update(type="collections.defaultdict", context=context)
        signature["out_spec"] = json.dumps(spec)

    return altered(SOURCE, "model.json", change)


MARKER, ONE, YES = {"as_string": "marker"}, {"as_int": 1}, {"as_bool": True}
FROM_FILE = "torch.ops.aten.from_file.default"
HOSTILE = {
    "sample inputs": lambda: altered(
        SOURCE, "model.pt", torch_saved(((Payload(),) * 2, {"mask": 1}))
    ),
    "bare pickle": lambda: altered(SOURCE, "model.pt", pickle.dumps(Payload(), protocol=0)),
    "old weights": lambda: altered(
        ARCHIVES / "torch-2.6/dynamic.pt2", "dict.pt", torch_saved(Payload())
    ),
    "pickled weight": pickled_weight,
    "opaque constant": opaque_constant,
    "size": lambda: replaced("Symbol('s27', positive=True, integer=True)", CODE),
    "guard": lambda: altered(
        SOURCE, "model.json", lambda d: d.update(guards_code=[f"{CODE} or True"])
    ),
    "value name": lambda: replaced('"layer_norm"', f'"a = {CODE}; b"'),
    "argument name": lambda: replaced(
        '"forward_arg_names": ["x"', f'"forward_arg_names": ["x={CODE}"'
    ),
    "function": lambda: calling("builtins.exec", {"as_string": CODE}),
    "attribute walk": lambda: calling("torch.os.mkdir", MARKER),
    "import by operator": lambda: calling("torch.ops.import_module", {"as_string": "planted"}),
    "file operator": lambda: calling(FROM_FILE, MARKER, YES, ONE),
    "wrapped operator": lambda: calling(
        "torch.ops.higher_order.with_effects", ONE, {"as_operator": FROM_FILE}, MARKER, YES, ONE
    ),
    "container import": importing,
    "library": lambda: zipped(
        members(SOURCE) | {"dynamic/data/aotinductor/model/a.wrapper.so": b"ELF"}
    ),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text(CODE)
    yield tmp_path
    sys.modules.pop("planted", None)


@pytest.mark.parametrize("name", HOSTILE)
def test_no_verb_runs_a_payload_and_audit_reports_it(name, folder):
    Path("m.pt2").write_bytes(HOSTILE[name]())
    for command in COMMANDS:
        result = CliRunner().invoke(_cli.pt2, command.split(), catch_exceptions=False)
        assert not Path("marker").exists(), command
        assert result.exit_code == 1 or not command.startswith("audit")
    assert "danger" in {finding.kind for finding in pt2kit.audit("m.pt2").findings}


@pytest.mark.parametrize(
    "name", ["sample inputs", "pickled weight", "size", "guard", "container import"]
)
def test_the_payloads_are_real_since_stock_torch_runs_them(name, folder):
    with contextlib.suppress(Exception):
        torch.export.load(io.BytesIO(HOSTILE[name]())).module()(
            torch.zeros(3, 5, 8), torch.zeros(6, 8), mask=torch.ones(3, 5).bool()
        )
    assert Path("marker").exists()


def test_control_characters_from_a_file_never_reach_the_terminal(pt2):
    Path("m.pt2").write_bytes(replaced(",norm,", r",no\u001b[2Jrm,"))
    assert r"no\x1b[2Jrm" in pt2("capture", "m.pt2")
    assert "\x1b" not in pt2("capture", "m.pt2", "--select", "norm", status=2)
