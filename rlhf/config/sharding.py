"""The settings that divide training's memory among processes."""

from typing import Annotated, Literal

from pydantic import BaseModel

from rlhf.config.fields import Mark


class ShardingOptions(BaseModel, use_attribute_docstrings=True):
    """Sharding"""

    sharding: Annotated[Literal["auto", "none", "fsdp"], Mark.FREE] = "auto"
    """fsdp divides trainable weights, gradients and Adam's state among processes. auto follows Accelerate."""
