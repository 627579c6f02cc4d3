"""Measuring several things in turns, so that a busy moment hits them alike."""

import gc
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

WARM = 3  # calls that aren't timed, in which plans are compiled and pages are read


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds_alone(function):
    """Without the cost of collecting what an earlier call left behind."""
    gc.collect()
    return seconds(function)


def in_turns(functions, rounds, measure=seconds, warm_up=1):
    """Each function's measurements, one a round."""
    results = {name: [] for name in functions}
    for _ in range(warm_up + rounds):
        for name, function in functions.items():
            results[name].append(measure(function))
    return {name: values[warm_up:] for name, values in results.items()}


def median_ratio(values, peer):
    return statistics.median(a / b for a, b in zip(values, peer, strict=True))


def ratio(values, peer):
    """The median of the rounds' ratios, and half the range of their middle half."""
    ratios = [a / b for a, b in zip(values, peer, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    digits = 0 if middle >= 10 else 2
    return f"{middle:.{digits}f} ± {(high - low) / 2:.{digits}f}"


def milliseconds(values):
    return f"{statistics.median(values) * 1000:,.0f} ms"


def markdown(header, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)
    )


def python(code, *args):
    """The last line that the code prints in a fresh process, as a number."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], check=True, capture_output=True, text=True
    )
    return float(done.stdout.split()[-1])


def private_megabytes(process="self"):
    """Anonymous resident memory, which leaves out mapped files. Linux only."""
    fields = Path(f"/proc/{process}/status").read_text().split("RssAnon:")
    return int(fields[1].split()[0]) / 1000 if len(fields) > 1 else 0


def peak_megabytes(function):
    """The most private memory while the function runs, sampled every millisecond."""
    samples, done = [private_megabytes()], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        kept = function()
        samples.append(private_megabytes())
        del kept
    finally:
        done.set()
        watcher.join()
    return max(samples)
