"""The worker's own side of the pipes. See `worker`."""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from pt2kit._data.user_code import import_all
from pt2kit._errors import Error
from pt2kit._judge.backends.failure import messages_of
from pt2kit._judge.backends.telemetry import stop_usage_reports
from pt2kit._judge.backends.worker import Reply, Setup
from pt2kit._torch.provenance import our_imports

if TYPE_CHECKING:
    from pt2kit._judge.backends.host import Host

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    stop_usage_reports()
    warnings.simplefilter("ignore")
    # Imports and converters make millions of objects, which Python would keep scanning for cycles.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    requests, replies = _private_pipes()
    setup = pickle.load(requests)
    with our_imports():
        started = _attempt(partial(_host, setup))
        _send(replies, Reply(error=started.error, messages=started.messages))
        inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_read_requests, args=(requests, inbox), daemon=True).start()
        while True:
            method, arguments = inbox.get()
            _send(replies, _attempt(partial(getattr(started.value, method), *arguments)))
            del arguments
            if method == "load":
                gc.collect(1)  # A converter leaves its copies of the weights in cycles.


def _private_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Take the pipes away from standard input and output, which the back end may use."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A search may crash it many times.
    return requests, replies


def _host(setup: Setup) -> "Host":
    from pt2kit._judge.backends.host import host_for
    from pt2kit._torch.serde import import_serialiser

    import_serialiser()  # Or it would count against the first program's time limit.
    import_all(setup.imports)
    return host_for(setup.backend)


def _read_requests(pipe: IO[bytes], inbox: "queue.SimpleQueue[object]") -> None:
    """Reads in a thread, so that the worker ends with its parent even while a back end hangs."""
    try:
        while True:
            inbox.put(pickle.load(pipe))
    except Exception as error:  # noqa: BLE001 (unpickling may raise anything)
        print(f"can't read the request: {error!r}", file=sys.stderr)
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _attempt(action: Callable[[], object]) -> Reply:
    try:
        return Reply(value=action())
    except Error as error:
        return Reply(error=error)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the back end is being judged)
        return Reply(messages=messages_of(error))


def _send(pipe: IO[bytes], reply: Reply) -> None:
    pickle.dump(reply, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()
