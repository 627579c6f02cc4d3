"""llama.cpp as a peer: its input file, its quantiser, its KL divergence and its speed."""

import json
import re
import shutil
import subprocess

import gguf
import torch

CHUNK, CHUNKS = 256, 8


def is_installed():
    return shutil.which("llama-bench") is not None


def _run(*command):
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return done.stdout


def write_gguf(model, tokenizer, path):
    """A Llama model with a byte-level tokenizer, in float16."""
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    head_size = config.hidden_size // config.num_attention_heads
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": float(config.rope_parameters["rope_theta"]),
        "rope_dimension_count": head_size,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokenizer.convert_ids_to_tokens(range(config.vocab_size)),
        "token_types": [
            gguf.TokenType["CONTROL" if token in tokenizer.added_tokens_decoder else "NORMAL"]
            for token in range(config.vocab_size)
        ],
        "token_merges": [
            " ".join(pair)
            for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        ],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
    }
    for key, value in settings.items():
        getattr(file, f"add_{key}")(value)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    interleaved = torch.arange(head_size).view(2, -1).T.flatten()
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotation pairs neighbours.
            weight = weight.view(-1, head_size, weight.shape[1])[:, interleaved].flatten(0, 1)
        values = weight.to(torch.float16 if weight.dim() > 1 else torch.float32).numpy()
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def quantized(path, kind):
    result = path.with_name(f"{kind}.gguf")
    if not result.exists():
        _run("llama-quantize", path, result, kind)
    return result


def divergence(base, path, text_file):
    """From the base's scores, over the second half of each chunk."""
    scores = base.with_suffix(".scores")
    options = ("-f", text_file, "-c", CHUNK, "--chunks", CHUNKS, "--kl-divergence-base", scores)
    if not scores.exists():
        _run("llama-perplexity", "-m", base, *options)
    printed = _run("llama-perplexity", "-m", path, *options, "--kl-divergence")
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", printed)[1])


def speeds(path, threads, depths, count):
    """Tokens a second: written after each depth, and then read in a prompt of the greatest."""

    def bench(*options):
        printed = _run("llama-bench", "-m", path, "-t", threads, "-r", 1, "-o", "json", *options)
        return [row["avg_ts"] for row in json.loads(printed)]

    written = bench("-p", 0, "-n", count, "-d", ",".join(map(str, depths)))
    return [*written, *bench("-p", max(depths), "-n", 0)]
