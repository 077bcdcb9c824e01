"""Randomly initialised models of published shapes, with a tokenizer made from the data. Nothing is downloaded."""

import json
import re
from collections import Counter
from pathlib import Path

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "head_dim", "tie_word_embeddings")
SHAPES = {
    "tiny": ("llama", (2000, 64, 128, 2, 4, 2, 16, True)),  # to rehearse with
    "135M": ("llama", (49152, 576, 1536, 30, 9, 3, 64, True)),  # SmolLM2
    "0.6B": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128, True)),  # Qwen3
    "1.5B": ("qwen2", (151936, 1536, 8960, 28, 12, 2, 128, True)),  # Qwen2.5
    "7B": ("qwen2", (152064, 3584, 18944, 28, 28, 4, 128, False)),  # Qwen2.5
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def stage_shape(shape: str, folder: Path, data: Path) -> str:
    """Writes the model in bf16, unless it is there from an earlier call."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if not (path := folder / shape).exists():
        family, sizes = SHAPES[shape]
        ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0, "max_position_embeddings": 4096}
        config = AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)), **ids)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(partial := path.with_name(f"{shape}.partial"))
        word_tokenizer(data, config.vocab_size).save_pretrained(partial)
        partial.rename(path)
    return str(path)


def word_tokenizer(data: Path, size: int):
    """A token for each word. Every id decodes to a word that encodes back to it, so a reward model reads them all."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    text = " ".join(path.read_text(encoding="utf-8") for path in sorted(data.glob("*.jsonl")))
    common = [word for word, _ in Counter(re.findall(r"[A-Za-z]+|[.,?]", text)).most_common(size // 2)]
    words = list(dict.fromkeys(["<end>", "<unknown>", "<unused>", "user", "assistant", *common]))
    words += [f"w{number}" for number in range(size - len(words))]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    # TRL's PPO pads with `unk_token` here, and would hide the unknown words of a prompt.
    specials = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unused>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **specials)


def with_many_stops(model: str, folder: Path) -> str:
    """The same weights, with one token id in 200 made a stop token."""
    folder.mkdir()
    for path in Path(model).iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path.resolve())
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, size, 200))}))
    return str(folder)
