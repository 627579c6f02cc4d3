"""Each marked fault is found with its module, kind and line, and nothing else is."""

import inspect

import pytest
import torch

import pt2kit
from tests.cases import export_faults
from tests.export.check import more_faults
from tests.export.check.marks import check, expected, found, marked, skip_if_torch_gets_it_right
from tests.files import needs_torch

CASES = [case for case in export_faults.CASES if case is not export_faults.example_of_size_one]


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_known_cases(build):
    report = check(build())
    if expected(build.__name__):
        skip_if_torch_gets_it_right(build, report)
    assert found(report) == expected(build.__name__)
    assert report.ok == (not report.findings)
    assert all(finding.file == export_faults.__file__ for finding in report.findings)


@pytest.mark.slow
@pytest.mark.parametrize("name", more_faults.BUILDERS)
def test_further_cases(name):
    if name in ("calls_backward", "makes_a_torch_generator", "maps_over_rows"):
        needs_torch("2.10", "be held to these marks: its export accepts and refuses other things")
    build, path, item = more_faults.BUILDERS[name]
    report = check(build())
    if marked(item):
        skip_if_torch_gets_it_right(build, report)
    assert found(report) == sorted((path, *mark) for mark in marked(item))


def test_an_example_of_size_one_is_blamed_on_the_line_that_passed_it():
    case = export_faults.example_of_size_one()
    line = inspect.currentframe().f_lineno + 1
    report = pt2kit.check(case.model, case.args, dynamic_shapes=case.dynamic_shapes)
    assert found(report) == [("", "dim-specialized", line)]
    assert report.findings[0].file == __file__


def test_setting_a_one_byte_buffer_leaves_pythons_own_bytes_alone():
    class Once(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.tensor(False))

        def forward(self, x):
            y = torch.where(self.seen, x, -x)
            self.seen.fill_(True)
            return y

    assert pt2kit.check(Once().eval(), (torch.ones(2),)).ok
    assert bytes([0])[0] == bytes(2)[:1][0] == 0
