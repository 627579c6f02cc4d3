import json
from pathlib import Path

import pytest


def test_time_and_memory_add_up(pt2, convnet_file):
    report = pt2("run", convnet_file, "--profile", "--json")
    modules, operators = (
        {row["name"]: row for row in report[key]} for key in ("modules", "operators")
    )
    assert sum(row["milliseconds"] for row in operators.values()) == pytest.approx(
        report["milliseconds"]
    )
    assert modules["blocks"]["milliseconds"] == pytest.approx(
        sum(modules[f"blocks.{i}"]["milliseconds"] for i in (0, 1))
    )
    activation = 2 * 4 * 8 * 8 * 4
    assert (modules["blocks.0"]["bytes"], report["peak_bytes"]) == (3 * activation, 3 * activation)
    assert (modules["blocks.0.relu"]["count"], modules["blocks.0.relu"]["bytes"]) == (2, 0)
    assert operators["aten.conv2d.default"]["count"] == 5


def test_the_timeline_nests_operators_in_modules(pt2, convnet_file):
    assert "aten.conv2d.default" in pt2("run", convnet_file, "--timeline", "t.json")
    spans = {
        e["name"]: e
        for e in json.loads(Path("t.json").read_text())["traceEvents"]
        if e["ph"] == "X"
    }
    outer, inner = spans["blocks.1"], spans["conv2d %conv2d_4"]
    assert outer["ts"] < inner["ts"] < inner["ts"] + inner["dur"] < outer["ts"] + outer["dur"]
