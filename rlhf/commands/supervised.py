"""What `rlhf sft`, `dpo` and `reward` share: the supervised loop in a run, and figures on held-out rows."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from rlhf.commands.examples import count_units
from rlhf.commands.models import ancestry
from rlhf.commands.optimizer import make_updater
from rlhf.config.schema import SupervisedSettings
from rlhf.distributed.cluster import Cluster
from rlhf.models import Policy, RewardModel
from rlhf.runs.lineage import Lineage
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runs.seen import hashes_seen, unseen
from rlhf.runs.trainer import Trainer
from rlhf.runtime.checkpoints import State
from rlhf.train.supervised import Objective, SupervisedLoop, steps_per_epoch
from rlhf.train.update import total

T = TypeVar("T")

ROWS_TO_WATCH = 128  # of the held-out rows or prompts, those that are measured before and during training
_MOST_HELD_OUT = 1000  # in the closing measurement


@dataclass(frozen=True)
class Fit(Generic[T]):
    """What is left of supervised training once its models are freed."""

    steps: int
    steps_planned: int
    lineage: Lineage
    held_out: list[T]  # whose prompts neither this model nor an ancestor trains on
    at_start: dict[str, float]  # figures of the first ROWS_TO_WATCH of those, if asked for


@dataclass(frozen=True)
class HeldOutMonitor(Generic[T]):
    run: Run[SupervisedSettings]
    objective: Objective[T]
    items: Sequence[T]

    def figures(self) -> dict[str, float]:
        return measure(self.run, self.objective, self.items, self.run.cluster) if self.items else {}

    def after_step(self, step: int) -> dict[str, float]:
        due = (every := self.run.settings.eval_every) and step % every == 0
        return {f"eval_{name}": value for name, value in self.figures().items()} if due else {}

    def samples(self) -> list[dict[str, Any]]:
        return []

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


def fit(
    run: Run[SupervisedSettings],
    model: Policy | RewardModel,
    objective: Objective[T],
    train: Sequence[T],
    held_out: Sequence[T],
    *,
    measure_start: bool = False,
) -> Fit[T]:
    """Trains `model` on `train`, from wherever the run has got to."""
    settings = run.settings
    epoch = steps_per_epoch([objective.size(item) for item in train], settings.batch_size)
    steps = settings.steps or settings.epochs * epoch
    loop = SupervisedLoop(objective, train, settings.batch_size, make_updater(run, model, steps), settings.seed)
    lineage = ancestry(run).child(hashes_seen(item for step in range(min(steps, epoch)) for item in loop.batch(step)))
    held_out = _unseen(run, held_out, lineage)[:_MOST_HELD_OUT]
    monitor = HeldOutMonitor(run, objective, held_out[:ROWS_TO_WATCH])
    at_start = monitor.figures() if measure_start else {}
    Trainer(run, loop, steps, monitor, lineage).train()
    return Fit(loop.steps_done, steps, lineage, held_out, at_start)


@torch.no_grad()
def measure(run: Run[Any], objective: Objective[T], items: Sequence[T], cluster: Cluster) -> dict[str, float]:
    """The loss, and for pairs the accuracy."""
    sums = total(partial(objective.terms, items), cluster, run.compute.budget.retry)
    return {name: sums[name] for name in ("loss", "accuracy") if name in sums}


def free_memory() -> None:
    """Closing figures are measured on the export, which the main process loads once training is freed."""
    gc.collect()
    torch.cuda.empty_cache()


def summarise(run: Run[Any], fitted: Fit[Any], figures: Mapping[str, float], trouble: str | None) -> Summary:
    """`trouble` is what is wrong with the `figures` of the export."""
    kind = "test" if fitted.lineage.unrecorded else "held_out"
    if figures:
        run.say(f"{kind.replace('_', '-')} " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
    why = f"the last step, though {trouble}" if trouble else "the last step"
    summary = {"steps": fitted.steps, "exported_step": fitted.steps, "exported_because": why}
    summary |= {"steps_planned": fitted.steps_planned} if fitted.steps < fitted.steps_planned else {}
    return summary | {f"{kind}_{name}": value for name, value in figures.items()}


def _unseen(run: Run[Any], held_out: Sequence[T], lineage: Lineage) -> list[T]:
    fresh, notes = unseen(held_out, lineage.seen), []
    if seen := count_units(held_out) - count_units(fresh):
        notes.append(f"{seen} are left out of the figures, as this model or an ancestor trains on their prompts")
    if fresh and lineage.unrecorded:
        notes.append(f"nothing records whether {', '.join(lineage.unrecorded)} trained on them")
    if notes:
        run.notes["held out"] = note = "; ".join(notes)
        run.say(f"of those held out, {note}")
    return fresh
