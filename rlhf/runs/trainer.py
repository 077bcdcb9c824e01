"""Drives a training loop in its run: metrics, progress, callbacks, checkpoints and resuming."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

from rlhf.config.schema import TrainingSettings
from rlhf.config.validation import plain
from rlhf.distributed import sharding
from rlhf.distributed.cluster import Cluster
from rlhf.errors import Interrupted, StopTraining, UserError
from rlhf.runs import branch
from rlhf.runs.lineage import Lineage
from rlhf.runs.run import Run
from rlhf.runtime import migrations
from rlhf.runtime.checkpoints import State, load_checkpoint, save_checkpoint
from rlhf.runtime.signals import held, received, unswallowed
from rlhf.runtime.storage import saved_checkpoints
from rlhf.train.atomic import AtomicSteps, Loop


class Monitor(Protocol):
    """Watches a loop from outside."""

    def samples(self) -> list[dict[str, Any]]:
        """Lines for samples.jsonl about the step just taken."""

    def after_step(self, step: int) -> dict[str, float]:
        """Further metrics, whose time is not counted as the step's. It may raise `NothingToLearn`."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class NothingToLearn(UserError):
    """The steps so far are not worth saving, and would tie the folder to this job."""


class Trainer:
    """Building one resumes the run, or begins it. `planned` is the lineage that the model will have after `steps`."""

    def __init__(self, run: Run[TrainingSettings], loop: Loop, steps: int, monitor: Monitor, planned: Lineage) -> None:
        self.run, self.loop, self.steps, self.monitor = run, loop, steps, monitor
        self._atomic, self._lineage = AtomicSteps(loop), planned.state_dict()
        self._unconcluded: dict[str, float] | None = None  # the metrics of a step yet to be monitored and logged
        self._saved_at = time.monotonic()
        self._is_sharded = run.cluster.mesh is not None
        self._resume()
        self._signals_seen = len(received())

    def train(self) -> None:
        """Takes the remaining steps. However it ends, the last finished one is saved."""
        run, loop = self.run, self.loop
        with self.saving_at_exit(), unswallowed(), self._in_lockstep():
            self._conclude()
            with run.terminal.progress(run.title, loop.steps_done, self.steps) as advance:
                while loop.steps_done < self.steps:
                    with unswallowed():
                        metrics = self.step()
                        advance(loop.steps_done, metrics, next(iter(self.monitor.samples()), None))
        if skipped := loop.updater.skipped:
            run.say(f"{skipped} updates were skipped, as the loss or gradient was not finite")

    def step(self) -> dict[str, float]:
        """One step, logged, and saved if it is due."""
        with self._in_lockstep():
            metrics = self._step()
            if self._is_sharded:
                fresh = received()[self._signals_seen :]
                self._signals_seen += len(fresh)
                if stops := self.run.cluster.gather(fresh):
                    raise Interrupted("Interrupted.", stops[0])
        return metrics

    def _in_lockstep(self) -> AbstractContextManager[None]:
        """A sharded checkpoint needs every process, so a stop signal waits for the step's end, and then stops all."""
        return held() if self._is_sharded else nullcontext()

    def _step(self) -> dict[str, float]:
        run, loop = self.run, self.loop
        self._conclude()
        if loop.steps_done >= self.steps:
            raise UserError(f"all {self.steps} steps are done: give the run more steps")
        started = time.perf_counter()
        with self._atomic.step() as figures:
            metrics = {"step": loop.steps_done, "step_seconds": time.perf_counter() - started, **figures}
            metrics["learning_rate"] = run.settings.learning_rate * loop.updater.schedule(loop.steps_done - 1)
            if loop.updater.skipped:
                metrics["skipped_updates"] = loop.updater.skipped
            self._unconcluded = metrics
            run.log("samples.jsonl", self.monitor.samples())
        self._conclude()
        if run.callbacks and any(run.cluster.gather(self._call_back(metrics))):
            run.say(f"a callback ends the run after step {loop.steps_done} of {self.steps}")
            self.steps = loop.steps_done
        return metrics

    def _call_back(self, metrics: dict[str, float]) -> list[bool]:
        """Whether each callback asks for the run to end."""
        stops = []
        for callback in self.run.callbacks:
            try:
                callback(metrics)
            except StopTraining:
                stops.append(True)
        return stops

    def _conclude(self) -> None:
        """Monitors and logs the last step, once. If that is cut short, the step is saved with it still owed."""
        run, step = self.run, self.loop.steps_done
        if not self._atomic.is_whole:
            raise UserError("this job cannot go on after the error in its last step: start it again")
        if (metrics := self._unconcluded) is None:
            return
        try:
            metrics |= self.monitor.after_step(step)
        except NothingToLearn:
            self._atomic.is_whole = False
            raise

        def write() -> bool:
            run.folder.log("metrics.jsonl", [metrics])
            self._unconcluded = None
            return time.monotonic() - self._saved_at >= 60 * run.settings.save_minutes

        with held():
            is_overdue = run.on_main(write)
            self._unconcluded = None
            if is_overdue or step % run.settings.save_every == 0:
                self.save()
            run.cluster.track(step, metrics)

    def state_dict(self) -> State:
        logs = self.run.folder.log_sizes() if self.run.cluster.is_main else {}
        own = {"logs": logs, "unconcluded": self._unconcluded}
        return self.loop.state_dict() | self.monitor.state_dict() | self._lineage | own

    def load_state_dict(self, state: State) -> None:
        self.loop.load_state_dict(state)
        sharding.refresh(self.loop.updater.parameters)
        self.monitor.load_state_dict(state)
        self._unconcluded = state["unconcluded"]

    def save(self) -> None:
        """Writes a checkpoint of the last finished step, unless there is one."""
        with held():
            self._save(self.run.cluster)

    @contextmanager
    def saving_at_exit(self) -> Iterator[None]:
        """Saves the last finished step. After an error the other processes may be gone: the main one saves alone.

        A sharded run needs them, and is saved then only if all have stopped at the same step.
        """
        cluster = self.run.cluster
        try:
            yield
        except BaseException:
            with suppress(Interrupted, UserError), held():  # the first cause is the one to report
                if self._is_sharded and cluster.all_agree((self.loop.steps_done, self._atomic.is_whole)):
                    self._save(cluster)
                elif not self._is_sharded and cluster.is_main:
                    self._save(Cluster())
            raise
        self.save()

    def _save(self, cluster: Cluster) -> None:
        run, folder = self.run, self.run.out / "checkpoints"
        if not self._atomic.is_whole or self.loop.steps_done == run.saved_step or run.is_done:
            return
        save_checkpoint(folder, self.state_dict(), run.settings.keep_checkpoints, cluster)
        run.saved_step, self._saved_at = self.loop.steps_done, time.monotonic()

    def _resume(self) -> None:
        """From the run's own newest checkpoint, or else from the one that it branches from."""
        run, record = self.run, self.run.folder.record
        own = run.on_main(lambda: saved_checkpoints(run.out / "checkpoints"))
        if run.finished and not own:
            raise UserError(f"{run.out} holds a finished run with no checkpoint to go on from: choose another --out")
        origin = None if own else branch.origin(run)
        state: State = {"logs": {}}
        if path := own[-1] if own else origin:
            stored = load_checkpoint(path, run.cluster, into=None if origin else self.loop.updater.tensors())
            state = migrations.checkpoint_state(stored, list(self.loop.updater.named))
            if origin:
                branch.check_length(run, origin, state["step"], self.steps)
            elif state["step"] > self.steps:
                raise UserError(
                    f"{path.parents[1]} is already at step {state['step']}, past the {self.steps} asked for"
                )
            else:
                run.say(f"resuming after step {state['step']}")
            self.load_state_dict(branch.adapted(run, origin, state, self.state_dict()) if origin else state)
            run.saved_step = 0 if origin else state["step"]

        if record.finished and run.code_has_changed:
            record.finished["extent"] = None  # the earlier result stays for now, but is not this job's
        same_run = bool(own) or (record.running and not run.code_has_changed)
        run.begin()
        run.on_main(lambda: run.folder.rewind_logs(state["logs"] if own else {}, same_run))
        if origin:
            run.on_main(lambda: branch.copy_logs(origin, state["logs"], run.folder))
            self.save()
        run.cluster.start_tracking(plain(run.settings), record.run_id, record.logged_step)
