import copy
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rlhf.data import load

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# The token that ends a turn, then the template's other control tokens.
CONTROL_TOKENS = {
    "llama3": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "qwen2_5": ["<|im_end|>", "<|im_start|>"],
    "qwen3": ["<|im_end|>", "<|im_start|>"],
    "gemma": ["<end_of_turn>", "<start_of_turn>"],
    "phi3": ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"],
    "mistral_7b_v0_3": ["</s>", "[INST]", "[/INST]"],
}
PRETRAINED = {
    "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "distilbert/distilgpt2",
    "bert": "distilbert/distilbert-base-uncased",
}


def train_tokenizer(sentencepiece):
    """A small tokenizer that adds a BOS. Like Llama 2's, the SentencePiece one puts a space before text."""
    backend = Tokenizer(models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    text = "The sky is blue green. Hello world, a question and an answer\n\n\n user assistant one two three"
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@cache
def shared_tokenizer(name):
    if name in PRETRAINED:
        return AutoTokenizer.from_pretrained(PRETRAINED[name])
    return train_tokenizer(sentencepiece=name == "sentencepiece")


@pytest.fixture(scope="session")
def tokenizer_named():
    """A pretrained tokenizer, which must not be changed, or a fresh "bytes" or "sentencepiece" one."""
    return lambda name: shared_tokenizer(name) if name in PRETRAINED else copy.deepcopy(shared_tokenizer(name))


@pytest.fixture(scope="session")
def templates():
    return TEMPLATES


@pytest.fixture(
    scope="session",
    params=[
        *((name, "bytes") for name in ("llama3", "qwen2_5", "qwen3")),
        *((name, "sentencepiece") for name in ("gemma", "phi3", "mistral_7b_v0_3")),
        ("qwen3", "gpt2"),
        ("own", "instruct"),
    ],
    ids="-".join,
)
def chat_model(request):
    """A tokenizer with a stock chat template, and the token that ends its turns."""
    template, base = request.param
    if template == "own":
        return shared_tokenizer(base), "<|im_end|>"
    tokenizer = copy.deepcopy(shared_tokenizer(base))
    tokenizer.add_tokens(CONTROL_TOKENS[template], special_tokens=True)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return tokenizer, CONTROL_TOKENS[template][0]


@pytest.fixture(scope="session")
def chat():
    """Turns that alternate from the user's, after an optional system prompt."""

    def build(*texts, system=None):
        turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return [{"role": "system", "content": system}, *turns] if system else turns

    return build


@pytest.fixture
def load_rows(tmp_path):
    def load_rows(*rows, **columns):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load(str(path), columns=columns)

    return load_rows
