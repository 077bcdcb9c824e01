"""Tiny random models with a byte tokenizer, built with no download."""

import json
import os
from pathlib import Path

import torch

if not torch.cuda.is_available():  # Triton reads this as it is imported, which transformers brings about
    os.environ["TRITON_INTERPRET"] = "1"

from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from rlhf.data import Transcript
from rlhf.models import Compute

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPECIALS = ["<eos>", "<pad>", "<start>", "<end>"]
VOCABULARY = 256 + len(SPECIALS)
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
WINDOW = 12

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}  # for oneDNN, and bf16 by default
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": _GROUPED | {"attention_dropout": 0.3},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _MIXED,
    "phi3": _SIZES | {"num_key_value_heads": 2, "sliding_window": WINDOW},
    "gpt_neox": _SIZES,
    "granite": _GROUPED | {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "cohere": _GROUPED | {"logit_scale": 0.5},
    "olmo": _SIZES | {"clip_qkv": 0.5},  # writes to its projections' outputs
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},  # bypasses its base model
    "phi": _SIZES,  # its head has a bias
}
STOCK = {
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gpt_oss": _GROUPED | _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1},
}
LOOPED = {"hrm_text": _SIZES | {"head_dim": 8}}  # runs its layers in cycles
ENCODERS = {"bert": _SIZES, "mpnet": _SIZES, "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}}
CLASSIFIERS = {  # each is read in a way of its own
    "roberta": _SIZES,
    "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 48},
    "ctrl": {"n_embd": 32, "n_layer": 2, "n_head": 4, "dff": 48},
    "modernbert-decoder": _SIZES | {"bos_token_id": 2, "cls_token_id": 2, "sep_token_id": 3},
}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MULTIMODAL = {  # the text model, and the vision tower
    "gemma3": (_GROUPED | _MIXED, _SIZES | {"image_size": 32, "patch_size": 2}),
    "qwen3_5": (
        _GROUPED | _LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
        {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32},
    ),
}
MERGES = [("!", "!"), ("t", "h"), ("th", "e"), ("Ġ", "the"), ("o", "o"), ("Ġ", "g"), ("Ġg", "oo"), ("Ġgoo", "d")]
REMOTE_CODE = """
from transformers import LlamaForCausalLM, LlamaForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class RemotePolicy(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.__class__ = ClampedRMSNorm


class RemoteScorer(LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **_):
        states = self.model(input_ids, attention_mask=attention_mask).last_hidden_state
        return SequenceClassifierOutput(logits=self.score(states.mean(1)))


class ClampedRMSNorm(LlamaRMSNorm):
    def forward(self, states):
        return super().forward(states).clamp(-1, 1)
"""


def tokenizer(chat=False, reverse=False, *, bos=False, merges=False, pad="<pad>", pairs=False):
    """One token a byte, unless it has `merges`. With `pairs` it marks one text or two, as BERT's does."""
    alphabet, merged = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse), MERGES if merges else []
    tokens = SPECIALS + alphabet + [left + right for left, right in merged]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merged))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    options, markers = {}, [("<start>", 2), ("<end>", 3)]
    if bos:
        backend.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=markers)
        options = {"bos_token": "<start>"}
    if pairs:
        backend.post_processor = processors.BertProcessing(*reversed(markers))
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        options = {"cls_token": "<start>", "sep_token": "<end>", "model_input_names": inputs}
    made = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token=pad, extra_special_tokens=SPECIALS[2:], **options
    )
    made.chat_template = TEMPLATE if chat else None
    return made


def save(folder, family="llama", *, labels=None, chat=False, seed=0, stops=None, text=None, remote=False, **changes):
    """A causal model, or with `labels` a classifier. Many `stops` make replies of uneven length.

    `text` holds options of `tokenizer`. A `remote` Llama has code of its own: a norm that clamps, or mean pooling.
    """
    words = tokenizer(chat, **text or {})
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": stops or ([0, 3] if chat else 0)}
    values = {"vocab_size": len(words), "initializer_range": 0.2, "pad_token_id": words.pad_token_id, **ids}
    values |= {} if family == "xlnet" else {"max_position_embeddings": 256}
    auto_class = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    if family in MULTIMODAL:
        values = {"text_config": values | MULTIMODAL[family][0] | changes, "vision_config": dict(MULTIMODAL[family][1])}
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    else:
        values |= (FAST | STOCK | LOOPED | ENCODERS | CLASSIFIERS)[family] | changes
    if labels:
        auto_class, values = AutoModelForSequenceClassification, {"id2label": dict(enumerate(labels))} | values
    config = AutoConfig.for_model(family, **values)
    torch.manual_seed(seed)
    model = auto_class.from_config(config)
    for weight in model.parameters():
        if weight.dim() == 1:  # norms and biases start at 1 or 0, where a fault in using them would not show
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if remote:
        own_class = "RemoteScorer" if labels else "RemotePolicy"
        (Path(folder) / "remote.py").write_text(REMOTE_CODE)
        auto_map = {auto_class.__name__: f"remote.{own_class}"}
        edit_json(Path(folder) / "config.json", auto_map=auto_map, architectures=[own_class])
    return str(folder)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def in_bf16(source, folder):
    """A copy of a causal model, stored as most published ones are."""
    AutoModelForCausalLM.from_pretrained(source).bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def compute(tokens=1024, precision="fp32", **options):
    return Compute(DEVICE, precision, micro_batch_tokens=tokens, **options)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(DEVICE).eval()


def stock_logprobs(model, transcript, temperature=1.0):
    """The oracle: one sequence alone through transformers' own forward pass."""
    ids = torch.tensor(transcript.ids, device=DEVICE)
    rows = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return torch.cat([rows[start - 1 : end - 1] for start, end in transcript.spans])


def transcripts(seed=0):
    """A shared system prompt, shared prompts, a repeat, and lengths from one token to well past the window."""
    generator = torch.Generator().manual_seed(seed)

    def ids(length):
        return tuple(torch.randint(4, VOCABULARY, (length,), generator=generator).tolist())

    system, made = ids(7), []
    for prompt, lengths in [(system + ids(9), (1, 20, 6)), (system + ids(70), (30, 2)), (ids(1), (5,))]:
        made += [Transcript(prompt + ids(length), ((len(prompt), len(prompt) + length),)) for length in lengths]
    return [*made, made[1], Transcript(ids(25), ((3, 6), (15, 22)))]


@torch.no_grad()
def disturb(parameters, size=0.05):
    """Moves weights as training would. LoRA starts as no change at all."""
    generator = torch.Generator().manual_seed(1)
    for parameter in parameters.values():
        parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights(folder):
    return load_file(Path(folder) / "model" / "model.safetensors")


def metrics(folder):
    """A run's metrics without their timings."""
    rows = read_rows(Path(folder) / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not name.endswith("_seconds")} for row in rows]


def effects(folder):
    """A run's metrics without those that repeat its settings."""
    echoes = ("learning_rate", "kl_coef")
    return repr([{name: value for name, value in row.items() if name not in echoes} for row in metrics(folder)])


def state(folder):
    """The newest checkpoint's tensors."""
    return load_file(max(Path(folder).glob("checkpoints/step-*")) / "tensors.safetensors")


def first_gradient(folder):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return torch.cat(
        [10 * tensor.flatten() for name, tensor in sorted(state(folder).items()) if name.startswith("exp_avg/")]
    )


def assert_identical(first, second):
    assert metrics(first) == metrics(second)
    for read in (weights, state):
        torch.testing.assert_close(read(first), read(second), atol=0, rtol=0)


def flags(settings):
    pairs = ((name, value if isinstance(value, list) else [value]) for name, value in settings.items())
    return [str(part) for name, values in pairs for part in (f"--{name.replace('_', '-')}", *values)]
