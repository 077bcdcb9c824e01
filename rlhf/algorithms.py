"""An online algorithm is a set of independent choices. The familiar names are presets of them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from rlhf.errors import UserError

Estimator = Literal["gae", "returns", "group", "leave_one_out"]
Scale = Literal["none", "group", "batch"]
Ratio = Literal["token", "sequence", "geometric"]
Reduction = Literal["token", "sequence", "constant"]
KLPlacement = Literal["reward", "k3_loss"]


@dataclass(frozen=True)
class Algorithm:
    """How episodes become updates. docs/algorithms.md gives the equation behind each choice."""

    estimator: Estimator
    advantage_scale: Scale = "none"
    ratio: Ratio = "token"
    reduction: Reduction = "token"
    kl_placement: KLPlacement = "reward"
    clip_low: float = 0.2
    clip_high: float = 0.2
    update_epochs: int = 1
    minibatches: int = 1
    target_kl: float | None = None
    discount: float = 1.0
    gae_lambda: float = 0.95
    value_clip: float | None = 0.2
    entropy_coef: float = 0.0
    dynamic_sampling: bool = False
    overlong_penalty: float = 0.0

    def __post_init__(self) -> None:
        if self.advantage_scale == "group" and not self.compares_groups:
            raise UserError("advantage_scale 'group' needs the estimator 'group' or 'leave_one_out'")
        if self.ratio != "token" and not (self.compares_groups and self.reduction == "sequence"):
            raise UserError(
                f"ratio '{self.ratio}' makes a whole reply one action, so it needs the reduction 'sequence' "
                "and the estimator 'group' or 'leave_one_out'"
            )

    @property
    def needs_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def compares_groups(self) -> bool:
        return self.estimator in ("group", "leave_one_out")


PRESETS = {
    # A fresh critic explains too little of a text's reward to stand in for it, so lambda is 1.
    "ppo": Algorithm("gae", advantage_scale="batch", minibatches=2, gae_lambda=1.0),
    "grpo": Algorithm("group", advantage_scale="group"),
    "rloo": Algorithm("leave_one_out", ratio="sequence", reduction="sequence"),
    "reinforce++": Algorithm("returns", advantage_scale="batch"),
    "dr_grpo": Algorithm("group", reduction="constant"),
    "dapo": Algorithm(
        "group",
        advantage_scale="group",
        clip_high=0.28,
        minibatches=2,
        dynamic_sampling=True,
        overlong_penalty=1.0,
    ),
    "gspo": Algorithm(
        "group",
        advantage_scale="group",
        ratio="geometric",
        reduction="sequence",
        clip_low=3e-4,
        clip_high=4e-4,
        minibatches=2,
    ),
    "reinforce": Algorithm("returns"),
    "reinforce_baseline": Algorithm("gae", gae_lambda=1.0),
    "a2c": Algorithm("gae"),
}


def spelled_out(settings: Mapping[str, Any]) -> str | None:
    """The preset that `settings` give choice by choice, as a saved config does, if they name another one."""
    if not {"algorithm", "estimator", "advantage_scale", "ratio", "reduction"} <= settings.keys():
        return None
    matches = [
        name
        for name, preset in PRESETS.items()
        if all(settings.get(key, value) == value for key, value in asdict(preset).items())
    ]
    return matches[0] if matches and settings["algorithm"] not in matches else None
