"""How a reward model was given its text in training, as far as its files tell."""

import re
from typing import Any

from rlhf.data.renderer import Scoring
from rlhf.models.sources import find_file

CALIBRATION_KEY, SCORING_KEY = "rlhf_calibration", "rlhf_scoring"
"""Every export's config has the first. One without the second was trained on one text, with no token types."""

_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_TRL_ADDS_EOS = (0, 24)  # from this version on, whose RewardConfig is also the first with `chat_template_path`


def is_ours(config: Any) -> bool:
    return hasattr(config, CALIBRATION_KEY)


def predates_scoring(config: Any) -> bool:
    return is_ours(config) and not hasattr(config, SCORING_KEY)


def recorded_scoring(name: str, config: Any) -> Scoring | None:
    """What the export of `rlhf reward` or of TRL's RewardTrainer says. None for any other model."""
    if is_ours(config):
        return getattr(config, SCORING_KEY, "text")
    if config.num_labels > 1:
        return None
    if arguments := find_file(name, "training_args.bin"):
        pickled = arguments.read_bytes()  # searched and not loaded, since a pickle can run code
        if b"trl.trainer.reward_config" in pickled:
            return "text_eos" if b"chat_template_path" in pickled else "text"
    card = path.read_text("utf-8", "replace") if (path := find_file(name, "README.md")) else ""
    if not re.search(r"^- reward-trainer$", card, re.MULTILINE):
        return None
    version = re.search(r"^- TRL:? (\d+)\.(\d+)", card, re.MULTILINE)
    return "text" if version and (int(version[1]), int(version[2])) < _TRL_ADDS_EOS else "text_eos"


def is_cross_encoder(config: Any, tokenizer: Any) -> bool:
    """Of an encoder: whether it rates a reply to a prompt. One with several labels classifies a single text."""
    separates = tokenizer.sep_token_id in tokenizer("a", "a")["input_ids"][:-1] and not tokenizer.chat_template
    return separates and (config.num_labels == 1 or any(hasattr(config, key) for key in _CROSS_ENCODER_KEYS))
