"""Tiny models of many architectures, with random weights, and inputs whose rows differ."""

import torch

_SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
_TEXT = _SMALL | {"vocab_size": 99, "intermediate_size": 24, "max_position_embeddings": 40}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
_IMAGE = _SMALL | {"image_size": 32, "patch_size": 8, "intermediate_size": 24}
_BOTH = {"vocab_size": 99, "d_model": 16, "use_cache": False}
_BART = _BOTH | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}

# By transformers' model type: the kind of inputs, and the settings.
TRANSFORMERS = {
    "bert": ("text", _TEXT),
    "roberta": ("text", _TEXT),
    "albert": ("text", _TEXT | {"embedding_size": 8}),
    "mpnet": ("text", _TEXT),
    "deberta-v2": ("text", _TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "gpt_neox": ("text", _TEXT | {"use_cache": False}),
    "opt": ("text", _TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16, "use_cache": False}),
    "bloom": ("text", _SMALL | {"vocab_size": 99, "use_cache": False}),
    "qwen3": ("text", _DECODER),
    "gemma2": ("text", _DECODER | {"sliding_window": 4}),
    "t5": ("text pair", _BOTH | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}),
    "bart": ("text pair", _BART),
    "vit": ("image", _IMAGE),
    "dinov2": ("image", _IMAGE),
    "swin": (
        "image",
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 8,
            "window_size": 4,
            "depths": [2, 1],
            "num_heads": [2, 2],
        },
    ),
    "convnext": ("image", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "segformer": (
        "image",
        {
            "hidden_sizes": [8, 8, 16, 16],
            "depths": [1] * 4,
            "num_attention_heads": [1, 1, 2, 2],
            "sr_ratios": [4, 2, 1, 1],
        },
    ),
    "mobilenet_v2": (
        "image",
        {"depth_multiplier": 0.25, "image_size": 32, "initializer_range": 0.3},
    ),
    "clip_text_model": ("text", _TEXT | {"eos_token_id": 2, "bos_token_id": 1}),
    "wav2vec2": (
        "audio",
        _TEXT
        | {
            "conv_dim": [8, 8],
            "conv_stride": [4, 4],
            "conv_kernel": [8, 8],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
        },
    ),
}


def tiny(model_type):
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TRANSFORMERS[model_type][1])
    return transformers.AutoModel.from_config(config).eval()


def padded_text(rows, length, vocabulary=99):
    ids = torch.randint(3, vocabulary, (rows, length))
    real = length - torch.arange(rows) * 3 % (length - 1)
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < real[:, None]).long()}


def inputs(model_type, rows):
    kind = TRANSFORMERS[model_type][0]
    if kind == "image":
        return {"pixel_values": torch.randn(rows, 3, 32, 32)}
    if kind == "audio":
        return {"input_values": torch.randn(rows, 400)}
    decoder = {"decoder_input_ids": torch.randint(3, 99, (rows, 7))} if kind == "text pair" else {}
    return padded_text(rows, 11) | decoder
