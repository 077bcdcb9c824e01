"""The groups of settings that say how episodes are sampled."""

from typing import Annotated, Any

from pydantic import BaseModel, StringConstraints
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from rlhf.config.fields import Mark, Several


class Sampling(BaseModel, use_attribute_docstrings=True):
    """Sampling"""

    max_new_tokens: Size = 64
    """The longest completion, in tokens."""
    temperature: Positive = 1.0
    """The sampling temperature. Log-probabilities and KL are taken at this temperature too."""
    stop: Several[Annotated[str, StringConstraints(min_length=1)]] = []
    """Strings that end a completion, besides the model's stop tokens."""
    kv_cache_tokens: Annotated[Size | None, Mark.FREE] = None
    """Tokens in the KV cache: sets memory, not results. By default 32768 on a CPU, and what fits on a GPU."""


class Decoding(BaseModel, use_attribute_docstrings=True):
    """Sampling"""

    samples_per_prompt: Size = 4
    """Completions for each prompt. With greedy, 1."""
    greedy: bool = False
    """Always take the likeliest token."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"samples_per_prompt": 1 if given.get("greedy") else cls.model_fields["samples_per_prompt"].default}

    def idle(self) -> dict[str, str]:
        return dict.fromkeys(["temperature", "samples_per_prompt"], "decoding is greedy") if self.greedy else {}
