"""The groups of settings that every training command has, and those of the supervised ones."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field
from pydantic import NonNegativeFloat as NonNegative
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from rlhf.config.fields import Location, Mark, Several, Source


class ModelOptions(BaseModel, use_attribute_docstrings=True):
    """What trains"""

    model: Annotated[Location, Mark.MODEL, Mark.START]
    """The model to start from: a Hub name or a folder."""
    from_checkpoint: Annotated[Location | None, Mark.FILE] = Field(None, alias="from")
    """Branch from a checkpoint of another run, or from that run's newest. Its settings are the defaults."""
    lora_rank: Annotated[Count, Mark.START] = 16
    """The rank of LoRA. 0 trains all weights."""
    lora_alpha: Annotated[Positive | None, Mark.START] = None
    """LoRA's update is scaled by this over the rank. By default twice the rank."""
    lora_targets: Annotated[Several[str], Mark.START] = []
    """The modules that get LoRA, as peft's target_modules. By default every linear layer."""
    continue_adapter: Annotated[bool, Mark.START] = False
    """Go on training the model's own LoRA adapter. By default it is merged, and a new one trains on top."""

    def idle(self) -> dict[str, str]:
        if self.continue_adapter:
            return dict.fromkeys(["lora_rank", "lora_alpha", "lora_targets"], "the adapter brings its own")
        return {} if self.lora_rank else dict.fromkeys(["lora_alpha", "lora_targets"], "lora_rank is 0")


class OptimizerOptions(BaseModel, use_attribute_docstrings=True):
    """Optimizer"""

    LEARNING_RATES: ClassVar[tuple[float, float]]  # with LoRA, and for all weights

    learning_rate: Positive = 0.0
    """Adam's peak learning rate. The default depends on the command and on lora_rank."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """After the warm-up, the learning rate falls toward zero in a line or a half cosine, or stays."""
    warmup: NonNegative | None = None
    """Steps of warm-up, or below 1 their share of all steps. By default 0.05, and 0 with a constant schedule."""
    weight_decay: NonNegative = 0.0
    """AdamW's decay of the model's matrices."""
    max_grad_norm: Positive = 1.0
    """Gradients are scaled down to this norm."""
    activation_checkpointing: Annotated[bool, Mark.FREE] = False
    """Compute each layer again in the backward pass, for less memory."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"learning_rate": cls.LEARNING_RATES[given.get("lora_rank") in (0, "0")]}


class HeldOutOptions(BaseModel, use_attribute_docstrings=True):
    """Held-out data"""

    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of prompts kept out of training. Every command picks the same ones. With eval_data, 0."""
    eval_data: Annotated[Source | None, Mark.DATA] = None
    """Separate data to validate on, with the same columns as data. RL takes up to 64 of its prompts."""
    eval_split: str | None = None
    """The split of eval_data."""

    @classmethod
    def implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"held_out": cls.model_fields["held_out"].default if given.get("eval_data") is None else 0.0}

    def idle(self) -> dict[str, str]:
        return {"eval_split": "there is no eval_data"} if self.eval_data is None else {"held_out": "there is eval_data"}


class CheckpointOptions(BaseModel, use_attribute_docstrings=True):
    """Checkpoints and trackers"""

    save_every: Annotated[Size, Mark.FREE] = 50
    """Steps between checkpoints."""
    save_minutes: Annotated[Positive, Mark.FREE] = 5.0
    """A step that ends this long after the last checkpoint is saved too."""
    keep_checkpoints: Annotated[Size, Mark.FREE] = 2
    """How many of the newest checkpoints stay on disk."""
    trackers: Annotated[Several[Literal["tensorboard", "wandb", "trackio"]], Mark.FREE] = []
    """Where else metrics go. By default nothing leaves the run folder."""


class SupervisedOptions(BaseModel, use_attribute_docstrings=True):
    """Steps and batches"""

    epochs: Annotated[Size, Mark.LENGTH] = 1
    """Passes over the data."""
    steps: Annotated[Size | None, Mark.LENGTH] = None
    """Optimizer steps, in place of epochs."""
    batch_size: Size = 16
    """Rows or pairs in a step, over all processes."""
    eval_every: Annotated[Size | None, Mark.FREE] = None
    """Steps between measurements on held-out rows. By default only the exported model is measured."""

    def idle(self) -> dict[str, str]:
        nothing_held_out = not (vars(self)["held_out"] or vars(self)["eval_data"])
        return ({"epochs": "steps is set"} if self.steps else {}) | (
            {"eval_every": "nothing is held out"} if nothing_held_out else {}
        )


class ReferenceOptions(BaseModel, use_attribute_docstrings=True):
    """KL penalty"""

    reference: Annotated[Location | None, Mark.MODEL] = None
    """The model that the KL is measured to. By default the model as it started."""
