import itertools
import json
import sys
import zipfile

import pytest
import torch

import pt2kit
from tests.files import in_new_process, members, saved, with_graph
from tests.models import Lambda


def chain(length):
    """An archive that adds one to its input, `length` times."""

    def lengthen(graph):
        (node,), meta = graph["nodes"], graph["tensor_values"]["add"]
        names = [
            graph["inputs"][0]["as_tensor"]["name"],
            *(f"v{i}" for i in range(1, length)),
            "add",
        ]
        graph["tensor_values"] |= dict.fromkeys(names, meta)
        graph["nodes"] = [
            node
            | {
                "name": made,
                "inputs": [
                    node["inputs"][0] | {"arg": {"as_tensor": {"name": read}}},
                    node["inputs"][1],
                ],
                "outputs": [{"as_tensor": {"name": made}}],
            }
            for read, made in itertools.pairwise(names)
        ]

    return with_graph(
        saved(torch.export.export(Lambda(lambda m, x: x + 1), (torch.zeros(1),))), lengthen
    )


def test_a_hundred_thousand_nodes():
    program = pt2kit.load(chain(100_000))
    assert pt2kit.run(program).item() == 100_000
    assert (
        pt2kit.capture(program, select="%v50000", output=False).activations["%v50000"].item()
        == 50_000
    )
    assert program.outputs[0].module == ""


class Holes:
    """A file that skips runs of zeros, so that gigabytes of them cost no disk and no time."""

    def __init__(self, file):
        self.file, self.tell, self.seek, self.flush = file, file.tell, file.seek, file.flush

    def write(self, data):
        self.file.seek(len(data), 1) if data is ZEROS else self.file.write(data)
        return len(data)


ZEROS = bytes(1 << 26)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps private memory alone")
def test_weights_past_four_gigabytes_run_under_a_one_gigabyte_cap(tmp_path):
    rows, width = 66, len(ZEROS) // 4
    with torch.device("meta"):
        model = Lambda(
            lambda m, x: m.table.sum() + m.last + x,
            table=torch.empty(rows, width),
            last=torch.empty(1),
        )
        contents = members(saved(torch.export.export(model, (torch.zeros(1),))))
    contents = {
        name: data.replace(b'"meta"', b'"cpu"')
        for name, data in contents.items()
        if "weight_" not in name
    }
    config = json.loads(contents[name := "archive/data/weights/model_weights_config.json"])
    for key, entry in config["config"].items():
        entry["path_name"] = key
    with (tmp_path / "m.pt2").open("wb") as file, zipfile.ZipFile(Holes(file), "w") as archive:
        info = zipfile.ZipInfo("archive/data/weights/table")
        padding = -(30 + len(info.filename) + 20 + 4) % 64
        info.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
        with archive.open(info, "w", force_zip64=True) as table:
            for _ in range(rows):
                table.write(ZEROS)
        archive.writestr("archive/data/weights/last", torch.tensor([2.0]).numpy().tobytes())
        for member, data in (contents | {name: json.dumps(config)}).items():
            archive.writestr(member, data)
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
import torch, pt2kit
print(pt2kit.run(pt2kit.load(sys.argv[1]), (torch.ones(1),)).item())
"""
    assert in_new_process(code, tmp_path / "m.pt2") == "3.0"
    (tmp_path / "m.pt2").unlink()
