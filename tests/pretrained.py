"""Tiny Hugging Face models with random weights, and their processors."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"a good bad film , very long".split()]
TEMPLATE = "{% for m in messages %}[CLS] {{ m.content }} {{ sep_token }}{% endfor %} very"
_TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": None}


def tokenizer():
    made = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    made.chat_template = TEMPLATE
    made.model_max_length = 24
    return made


def word_level(words="abcdefgh", **options):
    """A tokenizer that splits at spaces, and adds no token of its own."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {word: n for n, word in enumerate([*special.values(), *words])}
    own = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    own.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, **special, **options)


def bert(kind="SequenceClassification", labels=("SAD", "GLAD")):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        num_attention_heads=2,
        intermediate_size=8,
        num_hidden_layers=1,
        max_position_embeddings=24,
        initializer_range=0.5,
        id2label=dict(enumerate(labels)),
    )
    return getattr(transformers, f"BertFor{kind}")(config).eval()


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=2,
        max_position_embeddings=20,
        initializer_range=0.5,
        **_TOKENS,
    )
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        decoder_start_token_id=0, initializer_factor=5.0, **sizes, **_TOKENS
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def whisper(timestamps=0):
    """It hears one second. Its opening is the start, a language, the task and the format."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.WhisperConfig(
        d_model=8,
        max_source_positions=50,
        max_target_positions=20,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
        init_std=1.0,
        **sizes,
        **_TOKENS | {"vocab_size": len(WORDS) + timestamps},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=2,
        pad_token_id=0,
        is_multilingual=True,
        lang_to_id={"<|en|>": 1, "<|de|>": 3},
        task_to_id={"transcribe": 4},
        no_timestamps_token_id=11,
        suppress_tokens=[0, 1, 2, 3, 4, 11],
    )
    return model


def hooked(model, name):
    """A list that gets the first tensor of each call of that module."""
    seen = []
    model.get_submodule(name).register_forward_hook(
        lambda _, __, output: seen.append(output[0] if isinstance(output, tuple) else output)
    )
    return seen


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def archive(model, folder, *options):
    """The path of what `pt2 export` makes of the model."""
    from click.testing import CliRunner

    from pt2kit import _cli

    path = str(folder / "model.pt2")
    arguments = ["export", saved(model, folder / "source"), "-o", path, *options]
    result = CliRunner().invoke(_cli.pt2, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return path


def image_processor(family):
    """The class that needs no torchvision. Early releases of transformers 5 have no suffix."""
    name = f"{family}ImageProcessor"
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
