"""A test of a program that is the user's own command."""

import os
import re
import shlex
import signal
import subprocess

from pt2kit._errors import InputError
from pt2kit._notices import notify

_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception|Failure))\b", re.MULTILINE)


class CommandTest:
    """`{}` in the command stands for the program's file. No shell is used.

    A failure counts if `pattern` is found in its output. Without one, it must have the exit status
    of the first and end in the same Python exception, unless `any_failure`.
    """

    def __init__(
        self, command: str, pattern: re.Pattern[str] | None, timeout: float, any_failure: bool
    ) -> None:
        try:
            self._words = shlex.split(command, posix=os.name != "nt")
        except ValueError as error:
            raise InputError(f"can't split the test command: {error}") from None
        if not any("{}" in word for word in self._words):
            raise InputError("the test command has no {}", "Put {} where the file's path goes.")
        self._pattern = pattern
        self._timeout = timeout
        self._any_failure = any_failure
        self._first: tuple[int, list[str]] | None = None

    def fails(self, path: str) -> bool:
        result = self._run([word.replace("{}", path) for word in self._words])
        if result is None:
            notify(f"a test took over {self._timeout:g} s, and doesn't count as failing")
            return False
        status, output = result
        failure = (status, _EXCEPTION.findall(output)[-1:])
        if self._first is None:
            self._first = failure
            notify(f"at first, the test exits {status}: {output.strip()[-200:]}")
        if status == 0:
            return False
        if self._pattern is not None:
            return self._pattern.search(output) is not None
        return self._any_failure or failure == self._first

    def _run(self, words: list[str]) -> tuple[int, str] | None:
        """The exit status and all that it printed, or None if it took too long."""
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
                output = process.communicate(timeout=self._timeout)[0]
            except subprocess.TimeoutExpired:
                return None
            finally:
                if process.returncode is None and hasattr(os, "killpg"):
                    os.killpg(process.pid, signal.SIGKILL)
                elif process.returncode is None:
                    process.kill()
        return process.returncode, output.decode(errors="replace")
