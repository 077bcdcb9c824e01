"""Drives a loop: metrics, progress, checkpoints, signals, resuming, and the export at the end."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from rlhf import data
from rlhf.commands.card import model_card
from rlhf.commands.lineage import Lineage, read_lineage
from rlhf.commands.seen import hashes_seen
from rlhf.commands.stage import Stage, count_units
from rlhf.config.schema import Training
from rlhf.config.validation import plain
from rlhf.errors import Interrupted, UserError
from rlhf.models import Policy, Reference
from rlhf.models.loading import adapter_base
from rlhf.runtime.checkpoints import Checkpoint, newest_checkpoint, save_checkpoint
from rlhf.runtime.folder import LOGS
from rlhf.runtime.migrations import named_tensors
from rlhf.runtime.signals import held, unswallowed
from rlhf.runtime.storage import write_text, writing
from rlhf.train.atomic import AtomicSteps, Loop
from rlhf.train.update import ParameterGroup, Updater, constant, linear_decay

S = TypeVar("S", bound=Training)
T = TypeVar("T")

Callback = Callable[[Mapping[str, float]], object]
"""Called on every process with each step's metrics."""


class TrainingStage(Stage[S]):
    """`run` trains to the end and exports. Before that, `step` may be called by hand any number of times."""

    OUTPUTS: ClassVar[tuple[str, ...]] = ("model", "adapter", "prompts_seen.json", *LOGS)

    def __init__(self, settings: S, callbacks: Sequence[Callback] = ()) -> None:
        super().__init__(settings)
        self.callbacks = callbacks
        self.steps = 0
        self.atomic: AtomicSteps | None = None  # while there is a state of training to save
        self._unconcluded: dict[str, float] | None = None  # the metrics of a step that is yet to be checked and logged
        self._saved_step, self._saved_at = 0, time.monotonic()

    def build(self) -> Loop:
        """Loads the models, sets `steps`, and returns the loop at its start."""
        raise NotImplementedError

    def export(self) -> dict[str, Any]:
        """Stages the trained model, and returns the closing figures."""
        raise NotImplementedError

    def samples(self) -> list[dict[str, Any]]:
        """Lines for samples.jsonl about the step just taken."""
        return []

    def check(self, step: int) -> dict[str, float]:
        """Further metrics after a step, whose time is not counted as the step's."""
        return {}

    def extra_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return {}, {}

    def restore_extra(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any], step: int) -> None:
        pass

    @property
    def loop(self) -> Loop:
        if self.is_done:
            raise UserError(f"all steps of {self.out} are done: give the run more steps")
        if self.atomic is None:
            atomic = AtomicSteps(self.build())
            self._resume(atomic.loop)
            self.atomic, self._saved_at = atomic, time.monotonic()
        if not self.atomic.is_whole:
            raise UserError("this job cannot go on after the error in its last step: start it again")
        self._conclude(self.atomic.loop.steps_done)
        return self.atomic.loop

    def work(self) -> dict[str, Any]:
        self._train()
        return self.export()

    def _train(self) -> None:
        loop = self.loop
        title = getattr(self.settings, "algorithm", self.COMMAND)
        with unswallowed(), self.terminal.progress(title, loop.steps_done, self.steps) as advance:
            while loop.steps_done < self.steps:
                with unswallowed():
                    metrics = self.step()
                    advance(loop.steps_done, metrics)
            self.save()
        if skipped := loop.updater.skipped:
            self.say(f"{skipped} updates were skipped, as the loss or gradient was not finite")

    def step(self) -> dict[str, float]:
        """One step, logged, and saved if it is due."""
        loop, started = self.loop, time.perf_counter()
        if loop.steps_done >= self.steps:
            raise UserError(f"all {self.steps} steps are done: give the run more steps")
        assert self.atomic
        with self.atomic.step() as figures:
            metrics = {"step": loop.steps_done, "step_seconds": time.perf_counter() - started, **figures}
            metrics["learning_rate"] = self.settings.learning_rate * loop.updater.schedule(loop.steps_done - 1)
            if loop.updater.skipped:
                metrics["skipped_updates"] = loop.updater.skipped
            self._unconcluded = metrics
            self.write(lambda: self.folder.log("samples.jsonl", self.samples()))
        self._conclude(loop.steps_done)
        for callback in self.callbacks:
            callback(metrics)
        return metrics

    def _conclude(self, step: int) -> None:
        """Checks and logs a step, once. If the check is cut short, the step is saved with the check still owed."""
        if (metrics := self._unconcluded) is None:
            return
        metrics |= self.check(step)

        def write() -> None:
            self.folder.log("metrics.jsonl", [metrics])
            self._unconcluded = None
            overdue = time.monotonic() - self._saved_at >= 60 * self.settings.save_minutes
            if overdue or step % self.settings.save_every == 0:
                self._save_here()

        with held():
            self.write(write)
            self._unconcluded = None
            self.cluster.track(step, metrics)

    def save(self) -> None:
        """Writes a checkpoint of the last finished step, unless there is one."""
        with held():
            self.write(self._save_here)

    def _save_here(self) -> None:
        """All processes have the same state, so the main one saves it without the others."""
        if not (self.atomic and self.atomic.is_whole) or (loop := self.atomic.loop).steps_done == self._saved_step:
            return
        tensors, extra = self.extra_state()
        state = {"loop": loop.counters(), "skipped": loop.updater.skipped, "logs": self.folder.log_sizes()}
        state |= {"extra": extra, "unconcluded": self._unconcluded}
        checkpoint = Checkpoint(loop.steps_done, tensors | loop.updater.tensors(), state)
        save_checkpoint(self.out / "checkpoints", checkpoint, self.settings.keep_checkpoints)
        self._saved_step, self._saved_at = loop.steps_done, time.monotonic()

    def leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """However the job ends, its last finished step is saved."""
        if not self.cluster.is_main:
            return
        with suppress(*((Interrupted, UserError) if error else ())), held():  # the first cause is the one to report
            self._save_here()
        if self._saved_step and not self.is_done and isinstance(error, UserError | Interrupted):
            error.args = (f"{error}\nStep {self._saved_step} is saved, and the same command resumes.",)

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
            self.say(f"resuming after step {checkpoint.step}")
            self.restore_extra(extra, checkpoint.state["extra"], checkpoint.step)
            self._unconcluded = checkpoint.state["unconcluded"]
        record = self.folder.record
        if record.finished and self.code_has_changed:
            record.finished["extent"] = None  # the earlier result stays for now, but is not this job's
        same_run = bool(checkpoint) or (record.running and not self.code_has_changed)
        self.begin()
        self.write(lambda: self.folder.rewind_logs(checkpoint.state["logs"] if checkpoint else {}, same_run))
        self.cluster.start_tracking(plain(self.settings), record.run_id, record.logged_step)

    def split(self, items: Sequence[T], source: str | None = None) -> tuple[list[T], list[T]]:
        """What to train on, and what is held out."""
        train, held_out = data.split(items, self.settings.held_out)
        if not train:
            raise UserError(f"every prompt of {source or self.data.source} is held out: lower held_out, or add data")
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
        options |= self.text_options(settings.model)
        policy = Policy.load(settings.model, self.compute, lora_rank=settings.lora_rank, **options)
        self.describe(settings.model, policy)
        return policy

    def load_reference(self, policy: Policy) -> Reference:
        if self.settings.lora_rank:
            return Reference(policy, adapter_off=True)
        return Reference(Policy.load(self.settings.model, self.compute, as_reference=True), adapter_off=False)

    @cached_property
    def ancestry(self) -> Lineage:
        return read_lineage(self.settings.model)

    def lineage(self, items: Iterable[object]) -> Lineage:
        """Of the model that has now seen these too."""
        return self.ancestry.child(hashes_seen(items))

    def stage_policy(self, policy: Policy, lineage: Lineage) -> None:
        def write() -> None:
            with writing(self.out / "model"):
                policy.save(self.staging / "model")
                # An adapter on top of another would name the first one's base, and load as a different model.
                if self.settings.lora_rank and not adapter_base(self.settings.model):
                    policy.weights.save_adapter(adapter := self.staging / "adapter")
                    policy.renderer.save(adapter)
                    replace(lineage, base=self.identity["model"][0]).write(adapter)

        self.write(write)

    def stage_records(self, lineage: Lineage, results: Mapping[str, Any]) -> None:
        """What is said of the staged model."""

        def write() -> None:
            card = model_card(self.COMMAND, plain(self.settings), self.notes, results)
            write_text(self.staging / "model" / "README.md", card)
            write_text(self.staging / "prompts_seen.json", json.dumps(sorted(lineage.seen)))
            with writing(self.out / "model"):
                lineage.write(self.staging / "model")

        self.write(write)
