"""The run object: one job's settings, processes, terminal and folder."""

import datetime
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from rlhf.config.branch import run_folder
from rlhf.config.commands import Command
from rlhf.config.common import RuntimeOptions
from rlhf.config.fields import Mark, as_list, marked
from rlhf.config.schema import JobSettings
from rlhf.config.validation import plain
from rlhf.distributed.launch import Launched
from rlhf.errors import Interrupted, UserError
from rlhf.evaluation import Report, RewardReport
from rlhf.models import Compute
from rlhf.rewards.fingerprint import in_use
from rlhf.runs.identity import changes, check_adapters, code_of, identity, read_data
from rlhf.runs.result import Result, Summary, what_was_exported
from rlhf.runtime import garbage
from rlhf.runtime.console import Terminal
from rlhf.runtime.folder import Record, RunFolder, read_run
from rlhf.runtime.signals import interruptible
from rlhf.runtime.storage import saved_checkpoints, writing

S = TypeVar("S", bound=JobSettings, covariant=True)
T = TypeVar("T")

Callback = Callable[[Mapping[str, float]], object]
"""Called on every process with each step's metrics."""

_PROMPTS_A_ROUND = 32  # for each process


def start(settings: RuntimeOptions) -> tuple[Launched, Terminal, Compute]:
    """The processes, the terminal and the device."""
    garbage.resume()
    out, sharding = Path(getattr(settings, "out", ".")).expanduser(), getattr(settings, "sharding", "none")
    cluster = Launched(getattr(settings, "trackers", ()), out, sharding)
    terminal = Terminal(quiet=not cluster.is_main)
    for option in cluster.asked.unused:
        terminal.say(f"Accelerate's {option} is not used")
    check_adapters(dict(settings))
    precision = settings.precision
    if precision == "auto" and cluster.asked.mixed_precision:
        precision = "bf16" if cluster.asked.mixed_precision == "bf16" else "fp32"
    compute = Compute(
        cluster.device,
        precision,
        micro_batch_tokens=settings.micro_batch_tokens,
        kv_cache_tokens=getattr(settings, "kv_cache_tokens", None),
        activation_checkpointing=getattr(settings, "activation_checkpointing", False)
        or cluster.asked.activation_checkpointing,
        speedups=settings.speedups,
        trust_remote_code=settings.trust_remote_code,
        mesh=cluster.mesh,
        say=terminal.say,
    )
    return cluster, terminal, compute


class Run(Generic[S]):
    """A context manager that holds the folder. `chained` says that the job is a stage of `rlhf run`.

    A command loads its inputs, calls `begin` once they are known to be good, and writes its results under `staging`.
    """

    def __init__(self, command: Command, settings: S, callbacks: Sequence[Callback] = (), *, chained: bool = False):
        self.command, self.settings, self.callbacks, self.chained = command, settings, callbacks, chained
        self.out = Path(settings.out).expanduser().absolute()
        self.notes: dict[str, str] = {}  # on the data, for reports and the model card
        self.saved_step = 0

    def __enter__(self) -> "Run[S]":
        settings = self.settings
        with ExitStack() as stack:
            self.cluster, self.terminal, self.compute = start(settings)
            stack.enter_context(interruptible())
            stack.callback(self.cluster.end_tracking)
            stack.enter_context(starting := ExitStack())
            starting.enter_context(self.terminal.heartbeat(self.title))
            self.data = read_data(settings)
            self.identity = identity(self.command.job, settings, self.data)
            outputs, compare = self.command.outputs, partial(changes, settings, self.identity)
            self.folder = RunFolder(self.out, self.identity, outputs, compare)
            self.staging = self.folder.staging
            stack.callback(self.folder.close)
            for function in self._function_objects:
                stack.enter_context(in_use(function))
            record, self.is_done = self.cluster.on_main(self._open)
            self.finished, self.first_format = record.finished, record.first_format
            self.date = datetime.date.fromisoformat(record.date)
            starting.close()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.saved_step and not self.is_done and isinstance(error, UserError | Interrupted):
            error.args = (f"{error}\nStep {self.saved_step} is saved, and the same command resumes.",)
        self._exit.__exit__(kind, error, traceback)

    def complete(self, work: Callable[["Run[Any]"], Summary]) -> Result:
        """Calls `work` and puts its results in place, unless the folder already holds them."""
        if self.is_done and self.finished:
            self.say("already finished.")
            summary = self.finished["summary"]
        else:
            with self.terminal.heartbeat(self.title):
                summary = work(self)
            self.say(*self.on_main(lambda: self.folder.finish(extent(self.settings), summary)))
            self.finished, self.is_done = {"summary": summary}, True
            gc.collect()  # models hold cycles, and whatever runs next needs their memory
        self.say(f"{what_was_exported(summary)}see {self.out / self.command.outputs[0]}")
        return Result(self.out, summary)

    def begin(self) -> None:
        """Writes run.json and config.yaml."""
        config = plain(self.settings) | {"out": str(self.out)}
        self.say(*self.on_main(lambda: self.folder.begin(config, chained=self.chained)))

    def on_main(self, action: Callable[[], T]) -> T:
        """Only the main process reads and writes the folder. The others wait, and learn if it failed."""
        return self.cluster.on_main(action)

    def log(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        self.on_main(lambda: self.folder.log(name, records))

    def write_report(self, report: Report | RewardReport) -> None:
        def write() -> None:
            with writing(self.out / "report.html"):
                report.write(self.staging)

        self.on_main(write)
        self.terminal.show(report)

    @property
    def title(self) -> str:
        return getattr(self.settings, "algorithm", self.command.name)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.terminal.say(f"{self.title}: {line}")

    def rounds(self, title: str, span: range, size: int = _PROMPTS_A_ROUND) -> Iterator[range]:
        """The positions of some prompts, `size` for each process at a time, with a progress bar."""
        with self.terminal.progress(title, span.start, span.stop) as advance:
            for start in span[:: size * self.cluster.size]:
                yield (part := range(start, min(start + size * self.cluster.size, span.stop)))
                advance(part.stop, {})

    @property
    def code_has_changed(self) -> bool:
        return any(self.identity.get(name) != code for name, code in code_of(self.folder.record.identity).items())

    @property
    def _function_objects(self) -> list[Callable[..., Any]]:
        specs = (spec for name in marked(self.settings, Mark.CODE) for spec in as_list(getattr(self.settings, name)))
        return [*filter(callable, specs)]

    def _open(self) -> tuple[Record, bool]:
        """The record of the job in the folder, and whether that has done all that is asked. Then nothing is written."""
        if not self._holds_result():
            self.folder.check_outputs()
            self.folder.lock()
        done = self._holds_result()
        if (origin := getattr(self.settings, "from_checkpoint", None)) and not saved_checkpoints(
            self.out / "checkpoints"
        ):
            parent = read_run(run_folder(origin)) or self.folder.record  # a branch renders text as that run did
            self.folder.record.date, self.folder.record.first_format = parent.date, parent.first_format
        return self.folder.record, done

    def _holds_result(self) -> bool:
        # After more steps of RL, a chain's report is of a model that is gone.
        self.folder.read(replace=self.chained and self.command.job == "eval")
        # Format 1 did not record what a function object does.
        unsure = self.folder.record.format == 1 and self._function_objects and not self.command.resumes
        return self.folder.holds(extent(self.settings)) and not unsure and not self.code_has_changed


def extent(settings: JobSettings) -> dict[str, Any]:
    """How much work a job is asked to do."""
    return {name: getattr(settings, name) for name in marked(settings, Mark.LENGTH)}
