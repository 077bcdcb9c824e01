"""Accounts for the weights of a checkpoint that its class lacks, and for those of the class that it lacks."""

import re
from collections.abc import Collection
from typing import Any

OTHER_MODALITY = re.compile(r"(^|\.)(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\.")
"""The parts of a multimodal model that text does not pass through."""

POOLER = re.compile(r"(^|\.)pooler\.")
_BUFFER = r"(attn|attention)\.(masked_)?bias|causal_mask|inv_freq|(cos|sin)_cached|(position|token_type)_ids|\._\w+"
# Published checkpoints hold these, and no output depends on them: old buffers, and layers that only pretraining used.
_SPARE = re.compile(rf"({_BUFFER})$|(^|\.)(mtp\w*|embeddings_project)\.|{POOLER.pattern}|{OTHER_MODALITY.pattern}")
_SPARE_IN_POLICY = re.compile(r"(v_head|value_head|multiple_choice_head)\.")
_SPARE_IN_CLASSIFIER = re.compile(r"(lm_head|embed_out|cls)\.")


def unused(model: Any, unexpected: Collection[str], *, new_head: bool) -> list[str]:
    """The unexpected weights that the model's outputs may depend on. Before a `new_head`, any old one may go."""
    spare_head = _SPARE_IN_POLICY if model.can_generate() else _SPARE_IN_CLASSIFIER
    parts = {name for parent in (model, model.base_model) for name, _ in parent.named_children()}
    return [
        key
        for key in unexpected
        if not (_SPARE.search(key) or spare_head.match(key) or (new_head and key.partition(".")[0] not in parts))
    ]


def in_body(model: Any, key: str) -> bool:
    """Whether a weight comes before the head. BERT's pooler counts as part of the head."""
    return key.startswith(f"{model.base_model_prefix}.") and not POOLER.search(key)


def listed(keys: Collection[str]) -> str:
    return f"the weight {min(keys)}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
