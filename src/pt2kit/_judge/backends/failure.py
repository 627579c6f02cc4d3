"""A refusal, a crash or a time-out of a back end, with all that it said."""

import re

from pt2kit._errors import RunError

REFUSED = "refused"
CRASH = "crash"

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LOG_LINES = 30
_REASON_LENGTH = 400
# Lines that every failure of a back end has, and that say nothing about this one.
_BOILERPLATE = re.compile(
    r"^(Check '.*' failed at |Exception from \S+:$|FrontEnd API failed|Summary:$|-- Conversion is"
    r"|Model wasn't fully converted|To facilitate the conversion|\[cpuinfo|Traceback \(most"
    r"|Original traceback|File \"|Use tlparse|Set TORCHDYNAMO_VERBOSE)"
)
_RUNTIME_LOG = re.compile(r"^\[\w+\.(?:cpp|h):\d+\] ")  # ExecuTorch raises only an error code.


class Failure(RunError):
    """`kind` is `REFUSED` or `CRASH`, and `stage` is "convert", "load" or "run".

    `reason` is the back end's own, in a line. `detail` has its whole message and its last output.
    """

    def __init__(self, kind: str, stage: str, reason: str, detail: str) -> None:
        super().__init__(f"the back end failed with {reason}")
        self.kind = kind
        self.stage = stage
        self.reason = reason
        self.detail = detail


def messages_of(error: BaseException) -> list[str]:
    """The exception and its causes, outermost first. ONNX names the operator only in the last."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__
    return [_COLOUR.sub("", f"{type(link).__name__}: {link}").strip() for link in chain]


def refusal(stage: str, messages: list[str], log: str = "") -> Failure:
    """The failure for an exception, given as `messages_of` it."""
    kind, _, text = messages[-1].partition(":")
    text = text.partition("While executing")[0]  # FX goes on to quote the model's source.
    logged = [line for line in _telling_lines(log) if _RUNTIME_LOG.match(line)]
    lines = [*_telling_lines(text)[:3], *(_RUNTIME_LOG.sub("", line) for line in logged[:2])]
    reason = f"{kind}: {' '.join(lines)}" if lines else kind
    return Failure(REFUSED, stage, _shortened(reason), _whole(messages, log))


def crash(stage: str, what_happened: str, log: str) -> Failure:
    last_words = _telling_lines(log)[-1:]
    reason = ": ".join([what_happened, *last_words])
    return Failure(CRASH, stage, _shortened(reason), _whole([what_happened], log))


def _telling_lines(text: str) -> list[str]:
    lines = (line.strip() for line in _COLOUR.sub("", text).splitlines())
    return [line.removeprefix("-- ") for line in lines if line and not _BOILERPLATE.match(line)]


def _shortened(reason: str) -> str:
    return reason if len(reason) <= _REASON_LENGTH else reason[: _REASON_LENGTH - 1] + "…"


def _whole(messages: list[str], log: str) -> str:
    text = "\n\nCaused by ".join(messages)
    last_lines = _COLOUR.sub("", log).strip().splitlines()[-_LOG_LINES:]
    return "\n".join([text, "", "Its last output:", *last_lines]) if last_lines else text
