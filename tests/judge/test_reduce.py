import runpy
import shlex
import sys
from pathlib import Path

import pytest

import pt2kit
from tests.archive.test_scale import chain
from tests.files import in_stock, on_samples
from tests.models import assert_identical


def has_chain(program, first, second):
    flow = program.flow
    return any(
        s.node.op == first and any(u.node.op == second for u in flow.users[s.name])
        for s in flow.steps
        if s.defines
    )


def test_two_adjacent_operators_with_their_real_inputs(language_file):
    program, tried = pt2kit.load(language_file), []
    small = pt2kit.reduce(
        program, lambda part: tried.append(in_stock(part)) or has_chain(part, "linear", "gelu")
    )
    assert [step.node.op for step in small.flow.steps] == ["linear", "gelu"] and len(tried) <= 16
    assert_identical(
        on_samples(in_stock(small)), pt2kit.capture(program).activations["layers.0.mlp.1"]
    )


def test_two_distant_operators(convnet_file):
    small = pt2kit.reduce(
        pt2kit.load(convnet_file),
        lambda part: {"batch_norm", "linear"} <= {s.node.op for s in part.flow.steps},
    )
    assert [step.node.op for step in small.flow.steps] == ["batch_norm", "linear"]


TEST = """
import os, sys, time, zipfile
graph = zipfile.ZipFile(sys.argv[1]).read("archive/models/model.json").decode()
if "aten.mean" in graph:
    print("mean is broken", flush=True)
    os.abort()
sys.exit("something else" if "aten.conv2d" in graph else 0)
"""


def test_the_command_holds_to_the_same_failure(pt2, convnet_file):
    Path("my test.py").write_text(TEST)
    test = f"{shlex.quote(sys.executable)} 'my test.py' {{}}"
    for options, op in (
        (("--fail-regex", "mean is"), "mean"),
        (("--any-failure",), "conv2d"),
        (("--script", "repro.py"), "mean"),
    ):
        pt2("reduce", convnet_file, "-o", "small.pt2", "--test", test, *options)
        assert [step.node.op for step in pt2kit.load("small.pt2").flow.steps] == [op]
    runpy.run_path("repro.py")
    assert_identical(pt2kit.run(pt2kit.load("repro.pt2"))[0], pt2kit.run(pt2kit.load("small.pt2")))


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("-c pass {}", "nothing to reduce"),
        ("-c 'import time; time.sleep(60)' {}", "took over 1 s"),
        ("-c pass", "no {}"),
    ],
)
def test_a_test_that_does_not_fail_is_refused(pt2, convnet_file, test, message):
    command = f"{shlex.quote(sys.executable)} {test}"
    assert message in pt2(
        "reduce", convnet_file, "-o", "small.pt2", "--test", command, "--timeout", 1, status=2
    )
    assert not Path("small.pt2").exists()


@pytest.mark.parametrize("wanted", [(3,), (1700,), (999, 1000, 1001), (10, 1990)])
def test_a_long_program_is_reduced_wherever_its_failure_lies(wanted):
    names = [f"v{index}" for index in wanted]
    small = pt2kit.reduce(
        chain(2000), lambda part: set(names) <= {node.name for node in pt2kit.nodes(part)}
    )
    assert [node.name for node in pt2kit.nodes(small)] == names
    # Each node adds one to a zero, so this is right only if the real tensors reached the part.
    results = pt2kit.capture(small, select=[f"%{name}" for name in names]).activations
    assert [value.item() for value in results.values()] == list(wanted)
