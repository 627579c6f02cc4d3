"""How long a fresh process takes to answer a sentence, and to write its first token."""

import subprocess
import sys
import time

from benchmarks.hub import CHAT, QUESTION, SENTIMENT, archive, use_local_copies
from benchmarks.timing import in_turns, markdown, milliseconds, ratio

ROUNDS = 5
TEXT = "a lovely film"
PIPELINE = """
import sys, transformers
print(transformers.pipeline("text-classification", sys.argv[1])(sys.argv[2])[0]["label"])
"""
FIRST_TOKEN = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
turn = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs, max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""


def _timed(arguments, answers, *, to_first_byte):
    """The seconds until the process ends, or until it first prints. Its text goes to `answers`."""
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **pipes) as process:
        printed = process.stdout.read(1)
        first = time.perf_counter()
        printed += process.stdout.read()
    assert process.returncode == 0, arguments
    answers.append(printed.decode().strip())
    return (first if to_first_byte else time.perf_counter()) - start


def _row(job, ours, theirs, *, to_first_byte):
    answers = []
    times = in_turns(
        {"ours": ["-m", "pt2kit", *ours], "theirs": ["-c", *theirs]},
        ROUNDS,
        lambda arguments: _timed(arguments, answers, to_first_byte=to_first_byte),
    )
    assert answers[1] in answers[0], answers[:2]
    return [job, *map(milliseconds, times.values()), ratio(times["theirs"], times["ours"])]


def table():
    classifier, decoder = archive(SENTIMENT), archive(CHAT, cache=True)
    delivered = classifier.with_suffix(".onnx")
    lower = ["-m", "pt2kit", "lower", classifier, "--backend", "onnxruntime", "-o", delivered]
    subprocess.run([sys.executable, *lower], check=True, capture_output=True)
    use_local_copies()
    rows = [
        _row(
            "DistilBERT's answer, to the end of the process",
            ["run", classifier, "--text", TEXT, "--top", 1],
            [PIPELINE, SENTIMENT, TEXT],
            to_first_byte=False,
        ),
        _row(
            "The same from its `.onnx`",
            ["run", delivered, "--text", TEXT, "--top", 1],
            [PIPELINE, SENTIMENT, TEXT],
            to_first_byte=False,
        ),
        _row(
            "SmolLM2's first token",
            ["generate", decoder, "--chat", "--text", QUESTION, "--max-new-tokens", 1],
            [FIRST_TOKEN, CHAT, QUESTION],
            to_first_byte=True,
        ),
    ]
    return markdown(["Job", "`pt2`", "A transformers script", "Times faster"], rows)
