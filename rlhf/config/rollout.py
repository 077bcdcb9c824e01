"""The groups of settings that say how episodes are sampled."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StringConstraints, model_validator
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from rlhf.config.fields import Function, Mark, Several
from rlhf.errors import UserError


class SamplingOptions(BaseModel, use_attribute_docstrings=True):
    """Sampling"""

    max_new_tokens: Size = 64
    """The longest completion, or turn of an episode, in tokens."""
    temperature: Positive = 1.0
    """The sampling temperature. Log-probabilities and KL are taken at this temperature too."""
    stop: Several[Annotated[str, StringConstraints(min_length=1)]] = []
    """Strings that end a completion, besides the model's stop tokens."""
    kv_cache_tokens: Annotated[Size | None, Mark.FREE] = None
    """Tokens in the KV cache: sets memory, not results. By default 32768 on a CPU, and what fits on a GPU."""


class DecodingOptions(BaseModel, use_attribute_docstrings=True):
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


class ToolOptions(BaseModel, use_attribute_docstrings=True):
    """Tools and environments"""

    tools: Annotated[Several[Function], Mark.CODE] = []
    """Functions that the model may call, as file.py:function or module:function."""
    environment_factory: Annotated[Function | None, Mark.CODE] = Field(None, alias="environment")
    """A class with an object for each episode, as file.py:Class. It has tools as methods, or a step(text)."""
    max_turns: Size = 16
    """The most replies in an episode."""
    max_episode_tokens: Size = 4096
    """The most tokens after the prompt in an episode: replies, results and observations."""
    tool_timeout: Annotated[float, Field(gt=0, le=1e6), Mark.FREE] = 60.0
    """Seconds that one call of a tool or of the environment may take."""
    concurrent_calls: Annotated[Size, Mark.FREE] = 64
    """The most episodes whose tools or environments run at a time."""

    @property
    def interacts(self) -> bool:
        return bool(self.tools or self.environment_factory)

    def idle(self) -> dict[str, str]:
        limits = ["max_turns", "max_episode_tokens", "tool_timeout", "concurrent_calls"]
        return {} if self.interacts else dict.fromkeys(limits, "there are no tools and no environment")

    @model_validator(mode="after")
    def _fit_a_turn(self) -> Self:
        if self.interacts and dict(self)["max_new_tokens"] > self.max_episode_tokens:
            raise UserError(f"max_new_tokens is more than max_episode_tokens, {self.max_episode_tokens}")
        return self
