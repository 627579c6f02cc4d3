"""What one more token costs, beside transformers' `generate`."""

import time

import torch
import transformers

import pt2kit
from benchmarks.hub import CHAT, QUESTION, archive
from benchmarks.timing import in_turns, markdown, milliseconds, ratio

ROUNDS = 7
TOKENS = 33


class _Clock:
    """Notes when each token comes. It serves as transformers' streamer too."""

    def __init__(self):
        self.times = []

    def put(self, *_):
        self.times.append(time.perf_counter())

    def end(self):
        pass

    def per_token(self):
        """From the first new token to the last, which leaves out the prompt."""
        return (self.times[-1] - self.times[-TOKENS]) / (TOKENS - 1)


def _row(path, model, prompt):
    written = set()

    def ours(clock):
        program = pt2kit.load(path)  # Anew, so that no round profits from sizes checked before.
        written.add(pt2kit.generate(program, prompt, max_new_tokens=TOKENS, on_step=clock.put).ids)

    def theirs(clock):
        options = {"max_new_tokens": TOKENS, "do_sample": False, "streamer": clock}
        written.add(tuple(model.generate(torch.tensor([prompt]), **options)[0, -TOKENS:].tolist()))

    def measure(generate):
        clock = _Clock()
        generate(clock)
        return clock.per_token()

    times = in_turns({"ours": ours, "theirs": theirs}, ROUNDS, measure)
    assert len(written) == 1, written
    return [len(prompt), *map(milliseconds, times.values()), ratio(times["ours"], times["theirs"])]


def table(path=None):
    path = path or archive(CHAT, cache=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    rows = []
    for repeats in (1, 25):
        turn = [{"role": "user", "content": " ".join([QUESTION] * repeats)}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        rows.append(_row(path, model, prompt))
    return markdown(["Tokens in the prompt", "A token, ours", "In `generate`", "Ratio"], rows)
