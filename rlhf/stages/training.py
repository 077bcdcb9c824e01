"""Drives a loop: metrics, progress, checkpoints, signals, resuming, and the export at the end."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from rlhf import data
from rlhf.config.schema import Training
from rlhf.config.validation import plain
from rlhf.errors import Interrupted, UserError
from rlhf.models import Policy, Reference
from rlhf.models.loading import adapter_base
from rlhf.runtime.checkpoints import Checkpoint, newest_checkpoint, save_checkpoint
from rlhf.runtime.migrations import named_tensors
from rlhf.runtime.process import deferred_signals
from rlhf.runtime.storage import replacing
from rlhf.stages.card import model_card
from rlhf.stages.lineage import record_seen
from rlhf.stages.stage import Stage, count_units
from rlhf.train.update import ParameterGroup, Updater, constant, linear_decay

S = TypeVar("S", bound=Training)
T = TypeVar("T")

Callback = Callable[[Mapping[str, float]], object]
"""Called on every process with each step's metrics."""


class Loop(Protocol):
    steps_done: int
    updater: Updater

    def step(self) -> dict[str, float]: ...

    def counters(self) -> dict[str, float]: ...

    def restore(self, steps_done: int, counters: dict[str, float]) -> None: ...


class TrainingStage(Stage[S]):
    """`run` trains to the end and exports. Before that, `step` may be called by hand any number of times."""

    PRODUCT = "model"
    RESUMES = True

    def __init__(self, settings: S, callbacks: Sequence[Callback] = ()) -> None:
        super().__init__(settings)
        self.callbacks = callbacks
        self.steps = 0
        self._loop: Loop | None = None
        self._saved_step = 0

    def build(self) -> Loop:
        """Loads the models, sets `steps`, and returns the loop at its start."""
        raise NotImplementedError

    def export(self) -> dict[str, Any]:
        """Writes the trained model, and returns the closing figures."""
        raise NotImplementedError

    def samples(self) -> list[dict[str, Any]]:
        """Lines for samples.jsonl about the step just taken."""
        return []

    def check(self, step: int) -> dict[str, float]:
        """Further metrics after a step, whose time is not counted as the step's."""
        return {}

    def extra_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return {}, {}

    def restore_extra(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        pass

    @property
    def loop(self) -> Loop:
        if self._loop is None:
            self._loop = self.build()
            self._resume(self._loop)
        return self._loop

    def work(self) -> dict[str, Any]:
        loop = self.loop
        title = getattr(self.settings, "algorithm", self.COMMAND)
        with deferred_signals() as signals, self.terminal.progress(title, loop.steps_done, self.steps) as advance:
            while loop.steps_done < self.steps:
                metrics = self.step()
                advance(loop.steps_done, metrics)
                if received := self.cluster.gather(list(signals)):
                    self.save()
                    raise Interrupted(f"Saved step {loop.steps_done}. The same command resumes.", received[0])
            self.save()
        if skipped := loop.updater.skipped:
            self.terminal.say(f"{self.COMMAND}: {skipped} updates were skipped, as the loss or gradient was not finite")
        return self.export()

    def step(self) -> dict[str, float]:
        """One step, logged, and saved if it is due."""
        loop, started = self.loop, time.perf_counter()
        if loop.steps_done >= self.steps:
            raise UserError(f"all {self.steps} steps are done: give the run more steps")
        applied = loop.updater.applied
        try:
            figures = loop.step()
        except UserError as error:
            if loop.updater.applied == applied:  # half a step is no state to resume from
                self.save()
            saved = f"\nStep {self._saved_step} is saved, and the same command resumes." if self._saved_step else ""
            raise UserError(f"{error}{saved}") from error
        metrics = {"step": loop.steps_done, "step_seconds": time.perf_counter() - started, **figures}
        metrics["learning_rate"] = self.settings.learning_rate * loop.updater.schedule(loop.steps_done - 1)
        if loop.updater.skipped:
            metrics["skipped_updates"] = loop.updater.skipped
        self.write(lambda: self.folder.log("samples.jsonl", self.samples()))
        metrics = self._conclude(metrics)
        for callback in self.callbacks:
            callback(metrics)
        return metrics

    def _conclude(self, metrics: dict[str, float]) -> dict[str, float]:
        """Checks and logs a step. If the check fails, the step is saved with the check still owed."""
        step = self.loop.steps_done
        try:
            metrics = metrics | self.check(step)
        except UserError:
            self.save(unconcluded=metrics)
            raise
        self.write(lambda: self.folder.log("metrics.jsonl", [metrics]))
        self.cluster.track(step, metrics)
        if step % self.settings.save_every == 0:
            self.save()
        return metrics

    def save(self, unconcluded: Mapping[str, float] | None = None) -> None:
        loop = self.loop
        if loop.steps_done == self._saved_step:
            return

        def write() -> None:
            tensors, extra = self.extra_state()
            tensors = tensors | loop.updater.tensors()
            state = {"loop": loop.counters(), "skipped": loop.updater.skipped, "logs": self.folder.log_sizes()}
            checkpoint = Checkpoint(loop.steps_done, tensors, state | {"extra": extra, "unconcluded": unconcluded})
            save_checkpoint(self.out / "checkpoints", checkpoint, self.settings.keep_checkpoints)

        self.write(write)
        self._saved_step = loop.steps_done

    def _resume(self, loop: Loop) -> None:
        checkpoint = newest_checkpoint(self.out / "checkpoints", self.cluster)
        if checkpoint is None and self.finished:
            raise UserError(f"{self.out} holds a finished run with no checkpoint to go on from: choose another --out")
        if checkpoint is not None:
            if checkpoint.step > self.steps:
                raise UserError(f"{self.out} is already at step {checkpoint.step}, past the {self.steps} asked for")
            tensors = dict(checkpoint.tensors)
            if checkpoint.state["format"] == 1:
                tensors = named_tensors(tensors, list(loop.updater.named))
            extra = {key: tensors.pop(key) for key in list(tensors) if key.startswith("chosen/")}
            loop.updater.restore(tensors)
            loop.updater.skipped, self._saved_step = checkpoint.state["skipped"], checkpoint.step
            loop.restore(checkpoint.step, checkpoint.state["loop"])
            self.restore_extra(extra, checkpoint.state["extra"])
            self.terminal.say(f"{self.COMMAND}: resuming after step {checkpoint.step}")
        self.finished = None
        self.begin()
        self.write(lambda: self.folder.rewind_logs(checkpoint.state["logs"] if checkpoint else {}))
        self.cluster.start_tracking(plain(self.settings))
        if checkpoint and checkpoint.state["unconcluded"]:
            self._conclude(checkpoint.state["unconcluded"])

    def split(self, items: Sequence[T], source: str | None = None) -> tuple[list[T], list[T]]:
        """What to train on, and what is held out."""
        train, held_out = data.split(items, self.settings.held_out)
        if not train:
            raise UserError(f"every prompt of {source or self.settings.data} is held out: lower held_out, or add data")
        if held_out:
            self.terminal.say(f"{self.COMMAND}: training on {count_units(train)}, holding out {count_units(held_out)}")
        return train, held_out

    def updater(self, parameters: Mapping[str, nn.Parameter], *others: ParameterGroup) -> Updater:
        return Updater(
            [ParameterGroup("model", parameters, self.settings.learning_rate), *others],
            schedule=linear_decay(self.steps) if self.settings.schedule == "linear" else constant,
            max_grad_norm=self.settings.max_grad_norm,
            cluster=self.cluster,
            retry=self.compute.budget.retry,
        )

    def load_policy(self, **options: Any) -> Policy:
        settings = self.settings
        policy = Policy.load(
            settings.model, self.compute, lora_rank=settings.lora_rank, format=settings.format, **options
        )
        self.describe(settings.model, policy)
        return policy

    def load_reference(self, policy: Policy) -> Reference:
        if self.settings.lora_rank:
            return Reference(policy, adapter_off=True)
        return Reference(Policy.load(self.settings.model, self.compute), adapter_off=False)

    def export_model(self, save: Callable[[Path], None], results: Mapping[str, Any]) -> None:
        def write() -> None:
            with replacing(self.out / "model") as folder:
                save(folder)
                card = model_card(self.COMMAND, plain(self.settings), self.notes, results)
                (folder / "README.md").write_text(card, encoding="utf-8")

        self.write(write)

    def export_policy(self, policy: Policy, seen: Iterable[object], results: Mapping[str, Any]) -> None:
        def write_rest() -> None:
            record_seen(self.out, self.settings.model, seen)
            # An adapter on top of another would name the first one's base, and load as a different model.
            if self.settings.lora_rank and not adapter_base(self.settings.model):
                with replacing(self.out / "adapter") as folder:
                    policy.weights.save_adapter(folder)
                    policy.codec.save(folder)

        self.export_model(policy.save, results)
        self.write(write_rest)
