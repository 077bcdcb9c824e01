"""The groups of settings that most commands have: data, text, hardware and the output folder."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from pydantic import NonNegativeInt as Count
from pydantic import PositiveInt as Size

from rlhf.config.fields import Location, Mark, Several, Source
from rlhf.errors import UserError

_LONGEST_BY_DEFAULT = 4096  # tokens

LISTED_FIELDS = ("unused", "good", "bad")  # of `columns`, which take several values


def _joined(value: Any) -> str:
    return "|".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


class DataOptions(BaseModel, use_attribute_docstrings=True):
    """Data"""

    data: Annotated[Several[Source], Field(min_length=1), Mark.DATA]
    """A file, a folder or a Hub data set. Several are read in turn."""
    split: str | None = None
    """The split of a Hub data set or saved folder."""
    columns: dict[str, Annotated[str, BeforeValidator(_joined)]] = {}
    """Which column holds what, as field=column, for layouts that are not recognised."""
    max_length: Size | None = None
    """Tokens of prompt plus completion. By default the model's context, up to 4096."""

    def longest(self, context: int) -> int:
        """The most tokens of prompt plus completion, for a model with this context."""
        if self.max_length and self.max_length > context:
            raise UserError(f"max_length is {self.max_length}, but the model's context is {context} tokens")
        return self.max_length or min(context, _LONGEST_BY_DEFAULT)

    def longest_prompt(self, context: int, max_new_tokens: int) -> int:
        if max_new_tokens >= (longest := self.longest(context)):
            raise UserError(
                f"max_new_tokens is {max_new_tokens}, which leaves no room for a prompt in {longest} tokens"
            )
        return longest - max_new_tokens


class TemplateOptions(BaseModel, use_attribute_docstrings=True):
    """Chat template"""

    format: Literal["auto", "chat", "raw"] = "auto"
    """How text prompts reach the model. auto makes them a user turn if it has a chat template."""
    chat_template: Annotated[Location | None, Mark.FILE] = None
    """A .jinja file, or a model whose chat template to take. Only SFT takes one that brings new tokens."""
    chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, as name=value: enable_thinking=false, for one."""


class RuntimeOptions(BaseModel, use_attribute_docstrings=True):
    """Seed, hardware and memory"""

    seed: Count = 0
    """Decides the data order, the samples and new weights."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], Mark.FREE] = "auto"
    """The type to compute in; trainable weights are always fp32. auto takes bf16 where it is fast and accurate."""
    micro_batch_tokens: Annotated[Size | None, Mark.FREE] = None
    """Tokens in one forward pass: sets memory, not results. By default 1024 on a CPU, and what fits on a GPU."""
    speedups: Annotated[bool, Mark.FREE] = True
    """Use each speed-up that passes its check at load. Turned off, models run on transformers' own code."""
    trust_remote_code: Annotated[bool, Mark.FREE] = False
    """Run code that comes with a model."""


class OutputOptions(BaseModel, use_attribute_docstrings=True):
    """Output"""

    out: Annotated[Location, Mark.FREE]
    """The folder for the results."""
