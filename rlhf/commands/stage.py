"""What all stages share: processes, the terminal, data with its counts, and the folder for results."""

import datetime
import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch

from rlhf import data
from rlhf.commands.cut_replies import cut_column
from rlhf.commands.identity import CODE, as_list, changes, check_adapters, identity
from rlhf.commands.lineage import Lineage, read_lineage
from rlhf.commands.templating import text_options
from rlhf.config.schema import Job, Running, Templating, Training
from rlhf.config.validation import plain
from rlhf.distributed.launch import Launched
from rlhf.errors import UserError
from rlhf.evaluation import Report, RewardReport
from rlhf.models import Compute, Policy, RewardModel
from rlhf.rewards.fingerprint import in_use
from rlhf.rewards.importing import names_function
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.runtime import garbage
from rlhf.runtime.console import Terminal
from rlhf.runtime.folder import Record, RunFolder
from rlhf.runtime.process import quiet_libraries
from rlhf.runtime.signals import interruptible
from rlhf.runtime.storage import writing

S = TypeVar("S", bound=Job)
T = TypeVar("T")

_PROMPTS_A_ROUND = 32  # for each process


@dataclass(frozen=True)
class Result:
    """A finished stage: its folder, and its closing figures."""

    out: Path
    summary: Mapping[str, Any]

    @property
    def model(self) -> Path:
        """The exported model of a training stage."""
        return self.out / "model"


def what_was_exported(summary: Mapping[str, Any]) -> str:
    if "exported_step" not in summary:
        return ""
    why = f" ({summary['exported_because']})" if "exported_because" in summary else ""
    return f"exported step {summary['exported_step']} of {summary['steps']}{why}; "


def count_units(items: Sequence[object]) -> int:
    """Rows, or for comparisons their pairs."""
    return sum(len(item.comparison.pairs) if isinstance(item, data.EncodedComparison) else 1 for item in items)


def start(settings: Running) -> tuple[Launched, Terminal, Compute]:
    quiet_libraries()
    garbage.resume()
    torch.manual_seed(settings.seed)  # new weights are then the same on every process
    cluster = Launched(getattr(settings, "trackers", ()), Path(getattr(settings, "out", ".")).expanduser())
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
        activation_checkpointing=getattr(settings, "activation_checkpointing", False),
        speedups=settings.speedups,
        trust_remote_code=settings.trust_remote_code,
        say=terminal.say,
    )
    return cluster, terminal, compute


def load_rewards(
    settings: Any, name: str, rows: data.Data, compute: Compute, date: datetime.date | None = None
) -> WeightedReward:
    """The settings' "reward" or "judge"."""
    columns: Collection[str] = {column for prompt in rows.prompts() for column in prompt.columns}
    return WeightedReward.load(
        as_list(getattr(settings, name)),
        compute,
        weights=settings.reward_weight if name == "reward" else (),
        labels=as_list(getattr(settings, f"{name}_label")),
        columns=columns,
        timeout=settings.reward_timeout,
        date=date,
    )


def lineages(rewards: Any) -> dict[str, Lineage]:
    """Of the models among some rewards."""
    models = [spec for spec in as_list(rewards) if not callable(spec) and not names_function(spec)]
    return {model: read_lineage(model) for model in models}


class Stage(Generic[S]):
    """Use as a context manager, which holds the folder, and call `run`."""

    COMMAND: ClassVar[str]
    OUTPUTS: ClassVar[tuple[str, ...]]  # the files and folders that it writes; the first is what the user is after

    chained = False  # a stage of `rlhf run`

    def __init__(self, settings: S) -> None:
        self.settings, self.out = settings, Path(settings.out).expanduser().absolute()
        self.cluster, self.terminal, self.compute = start(settings)
        self.data = data.load(settings.data, columns=settings.columns, split=settings.split)
        self.notes: dict[str, str] = {}
        self._columns_taken = {cut_column(side) for side in ("chosen", "rejected")}
        self.identity = identity(self.COMMAND, settings, self.data)
        self.folder = RunFolder(self.out, self.identity, self.OUTPUTS, partial(changes, settings, self.identity))
        self.staging = self.folder.staging
        specs = (spec for name in ("reward", "judge") for spec in as_list(getattr(settings, name, None)))
        self._function_objects = [*filter(callable, specs)]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            stack.callback(self.cluster.end_tracking)
            stack.callback(self.folder.close)
            for function in self._function_objects:
                stack.enter_context(in_use(function))
            record, self.is_done = self.cluster.on_main(self._open)
            self.finished, self.first_format = record.finished, record.first_format
            self.date = datetime.date.fromisoformat(record.date)
            stack.push(self.leave)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The last chance to write. Other processes may be gone."""

    def _open(self) -> tuple[Record, bool]:
        """The record of the job in the folder, and whether that has done all that is asked. Then nothing is written."""
        if not self._is_done():
            self.folder.check_outputs()
            self.folder.lock()
        done = self._is_done()
        return self.folder.record, done

    def _is_done(self) -> bool:
        # After more steps of RL, a chain's report is of a model that is gone.
        self.folder.read(replace=self.chained and self.COMMAND == "eval")
        # Format 1 did not record what a function object does.
        unsure = self.folder.record.format == 1 and self._function_objects and not isinstance(self.settings, Training)
        return self.folder.holds(self._extent) and not unsure and not self.code_has_changed

    @property
    def code_has_changed(self) -> bool:
        return any(self.folder.record.identity.get(key) not in (None, self.identity.get(key)) for key in CODE)

    @property
    def _extent(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings if name in ("steps", "epochs")}

    def run(self) -> Result:
        """Does whatever is left to do."""
        if self.is_done and self.finished:
            self.say("already finished.")
            summary = self.finished["summary"]
        else:
            summary = self.work()
            self.say(*self.write(lambda: self.folder.finish(self._extent, summary)))
            self.finished, self.is_done = {"summary": summary}, True
        self.say(f"{what_was_exported(summary)}see {self.out / self.OUTPUTS[0]}")
        return Result(self.out, summary)

    def say(self, *lines: str) -> None:
        for line in lines:
            self.terminal.say(f"{self.COMMAND}: {line}")

    def in_rounds(self, title: str, count: int, work: Callable[[range], Sequence[T]]) -> list[T]:
        """One result for each of `count` prompts, a range of them at a time, with a progress bar."""
        results: list[T] = []
        with self.terminal.progress(title, 0, count) as advance:
            while len(results) < count:
                results += work(range(count)[len(results) : len(results) + _PROMPTS_A_ROUND * self.cluster.size])
                advance(len(results), {})
        return results

    def scoring_rounds(self, reward: WeightedReward, count: int, work: Callable[[list[int]], list[T]]) -> list[T]:
        """Spreads each round over the processes, and reports what the reward had to shorten."""

        def spread(span: range) -> list[T]:
            return self.cluster.map(lambda mine: work([span[index] for index in mine]), [1] * len(span))

        results = self.in_rounds(self.COMMAND, count, spread)
        if shortened := sum(self.cluster.gather([reward.shortened])):
            self.terminal.say(f"{self.COMMAND}: {shortened} texts were shortened to fit a reward model's context")
        return results

    def work(self) -> dict[str, Any]:
        """Loads, calls `begin` once the input is known to be good, works in `staging`, and returns closing figures."""
        raise NotImplementedError

    def begin(self) -> None:
        config = plain(self.settings) | {"out": str(self.out)}
        self.say(*self.write(lambda: self.folder.begin(config, chained=self.chained)))

    def write(self, action: Callable[[], T]) -> T:
        """Only the main process writes. The others wait, and learn if it failed."""
        return self.cluster.on_main(action)

    def write_report(self, report: Report | RewardReport) -> None:
        def write() -> None:
            with writing(self.out / "report.html"):
                report.write(self.staging)

        self.write(write)
        self.terminal.show(report)

    def describe(self, name: str, model: Policy | RewardModel) -> None:
        precision = "bf16" if model.backbone.mode.dtype == torch.bfloat16 else "fp32"
        if len(set(self.cluster.gather([(precision, model.backbone.shares_prefixes)]))) > 1:
            # They would divide each batch in different ways.
            raise UserError(f"{name} passed its checks on some processes alone: set --precision or --no-speedups")
        place = self.cluster.device.type + (f", {self.cluster.size} processes" if self.cluster.size > 1 else "")
        self.terminal.say(f"{self.COMMAND}: {name} in {precision} on {place}")

    def kept(self, encoded: data.Encoded[T], unit: str, source: data.Data | None = None) -> list[T]:
        """Reports all that was dropped, shortened or left unused, so load the rewards first. Refuses no rows at all."""
        source = source or self.data
        dropped = [*source.dropped.items(), *encoded.dropped.items()]
        parts = [f"{source.rows} rows read", f"{count_units(encoded.items)} {unit} kept"]
        parts += [f"{encoded.shortened} shortened"] * bool(encoded.shortened)
        parts += [f"{count} dropped ({reason})" for reason, count in dropped]
        name = ", ".join(Path(each).name for each in source.source.split(", "))
        self.notes[name] = line = ", ".join(parts)
        if not encoded.items:
            raise UserError(f"nothing in {source.source} can be used: {line}. See `rlhf inspect` and max_length.")
        self.say(f"{name}: {line}")
        if unread := ", ".join(source.unread(self._columns_taken)):
            self.notes[f"{name}, not used"] = unread
            self.say(f"{name}: not used: {unread}")
        return encoded.items

    def prompts(self, policy: Policy, max_new_tokens: int) -> list[data.EncodedPrompt]:
        """The data's prompts, each with room for a whole reply."""
        longest = self.settings.longest_prompt(policy.backbone.context, max_new_tokens)
        return self.kept(policy.renderer.encode_prompts(self.data.prompts(), longest), "prompts")

    def text_options(self, model: str) -> dict[str, Any]:
        assert isinstance(self.settings, Templating)
        return text_options(self.settings, model, self.compute) | {"date": self.date}

    def load_reward(self, name: str = "reward") -> WeightedReward:
        reward = load_rewards(self.settings, name, self.data, self.compute, self.date)
        self._columns_taken |= reward.columns
        for part in reward.rewards:
            if isinstance(part, ModelReward):
                self.describe(f"scoring with {part.name}", part.reward_model)
        return reward

    def load_judge(self) -> WeightedReward | None:
        return self.load_reward("judge") if self.identity["judge"] else None


def perform(stage: Stage[Any], before: Callable[[Stage[Any]], None] = lambda stage: None) -> Result:
    try:
        with stage:
            before(stage)
            result = stage.run()
    finally:
        vars(stage).clear()  # the collector may have frozen the stage, and would never free what it holds
    gc.collect()  # models hold cycles, and the next stage needs their memory
    return result
