"""From a command's settings to the options with which a model renders text."""

from typing import Any

from rlhf.config.schema import SFTSettings, Templating
from rlhf.errors import UserError
from rlhf.models import Compute
from rlhf.models.loading import load_text_side, load_tokenizer


def text_options(settings: Templating, model: str, compute: Compute) -> dict[str, Any]:
    """New tokens start at random, so a template that brings some is for SFT, which trains them."""
    options = settings.model_dump(include={"format", "chat_template", "chat_template_kwargs"})
    if settings.chat_template and not isinstance(settings, SFTSettings):
        tokenizer = load_text_side(model, compute, **options)[0].tokenizer
        if new := tokenizer.get_vocab().keys() - load_tokenizer(model, compute).get_vocab().keys():
            raise UserError(
                f"the chat template {settings.chat_template} uses the token {min(new)}, which {model} lacks: "
                "run `rlhf sft` with this template first, and start from its model"
            )
    return options
