"""What all stages share: processes, the terminal, data with its counts, and the folder for results."""

import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch

from rlhf import data
from rlhf.config.schema import Job, Judging, Rewarding, Running
from rlhf.config.validation import plain
from rlhf.errors import UserError
from rlhf.evaluation import Report, RewardReport
from rlhf.models import Compute, Policy, RewardModel
from rlhf.rewards.model import ModelReward
from rlhf.rewards.total import WeightedReward
from rlhf.runtime import collector
from rlhf.runtime.console import Terminal
from rlhf.runtime.folder import RunFolder
from rlhf.runtime.launch import Launched
from rlhf.runtime.process import quiet_libraries
from rlhf.runtime.storage import writing
from rlhf.stages.identity import identity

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


def count_units(items: Sequence[object]) -> int:
    """Rows, or for comparisons their pairs."""
    return sum(len(item.comparison.pairs) if isinstance(item, data.EncodedComparison) else 1 for item in items)


def start(settings: Running) -> tuple[Launched, Terminal, Compute]:
    quiet_libraries()
    collector.resume()
    torch.manual_seed(settings.seed)  # new weights are then the same on every process
    cluster = Launched(getattr(settings, "trackers", ()), Path(getattr(settings, "out", ".")).expanduser())
    terminal = Terminal(quiet=not cluster.is_main)
    asked_for_bf16 = settings.precision == "auto" and cluster.accelerator.mixed_precision == "bf16"
    compute = Compute(
        cluster.device,
        "bf16" if asked_for_bf16 else settings.precision,
        micro_batch_tokens=settings.micro_batch_tokens,
        kv_cache_tokens=getattr(settings, "kv_cache_tokens", None),
        activation_checkpointing=getattr(settings, "activation_checkpointing", False),
        speedups=settings.speedups,
        trust_remote_code=settings.trust_remote_code,
        say=terminal.say,
    )
    return cluster, terminal, compute


class Stage(Generic[S]):
    """Use as a context manager, which holds the folder, and call `run`."""

    COMMAND: ClassVar[str]
    PRODUCT: ClassVar[str]  # the file or folder that the user is after
    RESUMES: ClassVar[bool] = False  # a training run must go on after its reward function was mended

    replaces = False  # whether the results of another job in the folder may be overwritten

    def __init__(self, settings: S) -> None:
        self.settings, self.out = settings, Path(settings.out).expanduser().absolute()
        self.cluster, self.terminal, self.compute = start(settings)
        self.data = data.load(settings.data, columns=settings.columns, split=settings.split)
        self.notes: dict[str, str] = {}
        self.folder = RunFolder(
            self.out, {"command": self.COMMAND} | identity(settings, self.data, with_code=not self.RESUMES)
        )

    def __enter__(self) -> Self:
        try:
            self.finished = self.cluster.on_main(lambda: self.folder.open(replace=self.replaces))
        except BaseException:
            self.folder.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.folder.close()
        self.cluster.end_tracking()

    @property
    def _extent(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings if name in ("steps", "epochs")}

    @property
    def is_done(self) -> bool:
        return bool(self.finished) and self.finished["extent"] == self._extent and (self.out / self.PRODUCT).exists()

    def run(self) -> Result:
        """Does whatever is left to do."""
        if self.is_done and not self._may_have_changed():
            self.terminal.say(f"{self.COMMAND}: already finished.")
            summary = self.finished["summary"]
        else:
            summary = self.work()
            self.write(lambda: self.folder.finish({"extent": self._extent, "summary": summary}))
        self.terminal.say(f"{self.COMMAND}: see {self.out / self.PRODUCT}")
        return Result(self.out, summary)

    def _may_have_changed(self) -> bool:
        """Nothing tells whether a function object scores as it did, so its results are made anew."""
        specs = [*getattr(self.settings, "reward", ()), getattr(self.settings, "judge", None)]
        return not self.RESUMES and any(map(callable, specs))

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
        """Loads, calls `begin` once nothing can be wrong with the input, works, and returns closing figures."""
        raise NotImplementedError

    def begin(self) -> None:
        self.write(lambda: self.folder.begin(plain(self.settings) | {"out": str(self.out)}))

    def write(self, action: Callable[[], T]) -> T:
        """Only the main process writes. The others wait, and learn if it failed."""
        return self.cluster.on_main(action)

    def write_report(self, report: Report | RewardReport) -> None:
        def write() -> None:
            with writing(self.out / "report.html"):
                report.write(self.out)

        self.write(write)
        self.terminal.show(report)

    def describe(self, name: str, model: Policy | RewardModel) -> None:
        precision = "bf16" if model.backbone.mode.dtype == torch.bfloat16 else "fp32"
        place = self.cluster.device.type + (f", {self.cluster.size} processes" if self.cluster.size > 1 else "")
        self.terminal.say(f"{self.COMMAND}: {name} in {precision} on {place}")

    def kept(self, encoded: data.Encoded[T], unit: str, source: data.Data | None = None) -> list[T]:
        """Reports every row that was dropped or shortened, and refuses to go on with none."""
        source = source or self.data
        dropped = [*source.dropped.items(), *encoded.dropped.items()]
        parts = [f"{source.rows} rows read", f"{count_units(encoded.items)} {unit} kept"]
        parts += [f"{encoded.shortened} shortened"] * bool(encoded.shortened)
        parts += [f"{count} dropped ({reason})" for reason, count in dropped]
        self.notes[Path(source.source).name] = line = ", ".join(parts)
        if not encoded.items:
            raise UserError(f"nothing in {source.source} can be used: {line}. See `rlhf inspect` and max_length.")
        self.terminal.say(f"{self.COMMAND}: {Path(source.source).name}: {line}")
        return encoded.items

    def prompts(self, policy: Policy, max_new_tokens: int) -> list[data.EncodedPrompt]:
        """The data's prompts, each with room for a whole reply."""
        longest = self.settings.longest_prompt(policy.backbone.context, max_new_tokens)
        return self.kept(policy.codec.encode_prompts(self.data.prompts(), longest), "prompts")

    def load_reward(self, settings: Rewarding) -> WeightedReward:
        return self._load(settings.reward, settings.reward_weight, settings.reward_label)

    def load_judge(self, settings: Judging) -> WeightedReward | None:
        labels = [settings.judge_label] if settings.judge_label else []
        return self._load([settings.judge], [], labels) if settings.judge else None

    def _load(self, specs: Sequence[Any], weights: Sequence[float], labels: Sequence[str]) -> WeightedReward:
        columns: Collection[str] = {name for prompt in self.data.prompts() for name in prompt.columns}
        reward = WeightedReward.load(specs, self.compute, weights=weights, labels=labels, columns=columns)
        for part in reward.rewards:
            if isinstance(part, ModelReward):
                self.describe(f"scoring with {part.name}", part.scorer)
        return reward


def perform(stage: Stage[Any], before: Callable[[Stage[Any]], None] = lambda stage: None) -> Result:
    try:
        with stage:
            before(stage)
            result = stage.run()
    finally:
        vars(stage).clear()  # the collector may have frozen the stage, and would never free what it holds
    gc.collect()  # models hold cycles, and the next stage needs their memory
    return result
