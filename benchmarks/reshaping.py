"""What the edits make of pretrained models, beside eager PyTorch and stock export."""

import copy
import io
import itertools
import logging
import pydoc_data.topics
import re
import time

import torch
import transformers

import pt2kit
from benchmarks.timing import in_turns, markdown, ratio, seconds
from tests import zoo
from tests.architectures import padded_text

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def saved(program):
    pt2kit.save(program, file := io.BytesIO())
    return file.getvalue()


def stock(program):
    return torch.export.load(io.BytesIO(saved(program))).module()


def decibels(expected, actual):
    expected, actual = expected.double(), actual.double()
    return float(10 * (expected.square().sum() / (actual - expected).square().sum()).log10())


def freed_batch():
    model, batch = zoo.eager("distilbert"), padded_text(16, 128, 30000)
    sizes = dict.fromkeys(batch, {0: torch.export.Dim.DYNAMIC})  # noqa: RUF024
    native = torch.export.export(model, (), batch, dynamic_shapes=sizes).module()
    freed = stock(pt2kit.resize(zoo.archive("distilbert"), {"input_ids:0": (1, 64)}))
    times = in_turns({"native": lambda: native(**batch), "freed": lambda: freed(**batch)}, 7)
    yield (
        "DistilBERT freed, at batch 16",
        f"{ratio(times['freed'], times['native'])} of the time of a dynamic export",
    )


def halves():
    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", use_cache=False)
    for name, hub_id, load in (
        ("SmolLM2", zoo.MODELS["smollm2"].hub_id, lambda: zoo.eager("smollm2")),
        ("T5", "google-t5/t5-small", lambda: copy.deepcopy(t5).eval()),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
        texts = [dict(tokenizer(text, return_tensors="pt", truncation=True, max_length=16))
                 for text in sentences(2, least=20)]  # fmt: skip
        for inputs in texts if name == "T5" else ():
            inputs["decoder_input_ids"] = inputs["input_ids"].roll(1)
        sample, unseen = texts
        program = pt2kit.load(torch.export.export(load(), (), sample))
        expected, size = load()(**unseen).logits, len(saved(program))
        for dtype in (torch.bfloat16, torch.float16):
            half = pt2kit.cast(program, dtype)
            ours = decibels(expected, stock(half)(**unseen).logits)
            eager = decibels(expected, load().to(dtype)(**unseen).logits)
            yield (
                f"{name} in {str(dtype).removeprefix('torch.')}",
                f"{len(saved(half)) / size:.3f} of the file; {ours:.1f} dB, eager's {eager:.1f}",
            )


def sentences(count, least=6):
    """Real prose that is on every machine: Python's own manual."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]+\.", text))
    return list(itertools.islice((s for s in found if len(s.split()) >= least), count))


def int8_minilm():
    model = transformers.AutoModel.from_pretrained(MINILM).eval()
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(MINILM), sentences(192)
    sample = dict(tokenizer(texts[:2], return_tensors="pt", padding=True))
    sizes = dict.fromkeys(sample, dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC))
    program = pt2kit.load(torch.export.export(model, (), sample, dynamic_shapes=sizes))
    rows = [dict(tokenizer(text, return_tensors="pt")) for text in texts]
    given, unseen = rows[:128], rows[128:]
    checks = []
    pt2kit.quantize(program, given[:2], min_sqnr=0, force=True)  # The imports are not the search's.
    plain = min(seconds(lambda: [pt2kit.run(program, row) for row in given]) for _ in range(3))
    start = time.perf_counter()
    small = pt2kit.quantize(program, given, min_sqnr=15, report=checks.append)
    cost = (time.perf_counter() - start) / plain
    module, (check,) = stock(small), checks
    expected, actual = (
        torch.cat([run(**row).last_hidden_state[0] for row in unseen]) for run in (model, module)
    )
    yield (
        "MiniLM in int8, to 15 dB",
        f"{len(check.float_activations)} layers with float activations; from "
        f"{check.sqnr_without_kept:.1f} to {check.sqnr:.1f} dB, and "
        f"{decibels(expected, actual):.1f} on 64 more sentences; "
        f"the time of {cost:.0f} plain runs over its 128",
    )


def table():
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    with torch.no_grad():
        rows = [*freed_batch(), *halves(), *int8_minilm()]
    return markdown(("Edit", "Result"), rows)
