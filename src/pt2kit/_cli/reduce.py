"""pt2 reduce"""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
from pt2kit._cli.shared.feeding import Feeding, feeding
from pt2kit._errors import InputError
from pt2kit._ir.program import Program


@options.verb("reduce")
@click.argument("file", type=options.PATH)
@click.option(
    "--test",
    metavar="'COMMAND {}'",
    help="Fails, by exit status or crash, on the file {}. No shell is used.",
)
@click.option("--backend", metavar="aoti|FUNC", help="Fail where `pt2 compare --backend` does.")
@click.option("--fail-regex", metavar="REGEX", help="Count a failure only if its output matches.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="For one test. One that takes longer doesn't count as failing.",
)
@feeding
@options.output("Where the smallest failing program so far is kept.", required=True)
@options.opening
def command(
    file: str,
    test: str | None,
    backend: str | None,
    fail_regex: str | None,
    timeout: float,
    feeding: Feeding,
    out: str,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Shrink a failing program to a few nodes that still fail."""
    from pt2kit._api.save import save
    from pt2kit._archive.signals import unwinding_on_signals
    from pt2kit._debug.reduce import reduce
    from pt2kit._results.written import Edited

    tester = _Tester(
        _words(test, backend, opening), fail_regex, timeout, same_status=backend is not None
    )
    program = opening.load(file)
    fed = feeding.feed(program)
    kept: list[object] = [None, 0]
    with (
        unwinding_on_signals(),
        tempfile.TemporaryDirectory() as folder,
        progress("Reducing") as update,
    ):

        def fails(part: Program) -> bool:
            save(part, path := Path(folder, "part.pt2"))
            return tester.fails(str(path))

        def keep(best: Program, tests: int) -> None:
            if best is not kept[0]:
                save(best, out)
            kept[:] = [best, tests]
            update(tests, detail=f"tests; {len(best.flow.steps)} nodes still fail")

        best = reduce(program, fails, fed.args, fed.kwargs, on_progress=keep)
    targets = ", ".join(step.node.op for step in best.flow.steps[:8])
    note(f"reduced {len(program.flow.steps)} nodes in {kept[1]} tests, to {targets}")
    show(Edited(out, len(best.flow.steps), best.inputs, best.outputs, {}), as_json)


def _words(test: str | None, backend: str | None, opening: options.Opening) -> list[str]:
    if (test is None) == (backend is None):
        raise InputError("give either --test or --backend")
    if backend is not None:  # In a process of its own, since a compiler can crash.
        imports = [word for name in opening.imports for word in ("--import", name)]
        return [
            sys.executable,
            "-m",
            "pt2kit",
            "compare",
            "{}",
            "--backend",
            backend,
            *imports,
            *["--trust"] * opening.trust,
        ]
    try:
        words = shlex.split(test or "", posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"can't split the test command: {error}") from None
    if not any("{}" in word for word in words):
        raise InputError("the test command has no {}", "Put {} where the file's path goes.")
    return words


class _Tester:
    def __init__(
        self, words: list[str], pattern: str | None, timeout: float, same_status: bool
    ) -> None:
        try:
            self._pattern = re.compile(pattern or "")
        except re.error as error:
            raise InputError(f"--fail-regex is not a regular expression: {error}") from None
        self._words = words
        self._timeout = timeout
        self._same_status = same_status
        self._first_status: int | None = None

    def fails(self, path: str) -> bool:
        words = [word.replace("{}", path) for word in self._words]
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"can't run {words[0]!r}: {error.strerror}") from None
        with process:
            try:
                output = process.communicate(timeout=self._timeout)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                note(f"a test took over {self._timeout:g} s, and doesn't count as failing")
                return False
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL) if hasattr(
                        os, "killpg"
                    ) else process.kill()
        if self._first_status is None:
            self._first_status = process.returncode
            note(f"at first, the test exits {process.returncode}: {output.strip()[-200:]}")
        is_same = not self._same_status or process.returncode == self._first_status
        return process.returncode != 0 and is_same and self._pattern.search(output) is not None
