"""Every figure of the report: those of one model alone, and those of a model against the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlhf.evaluation import degeneration
from rlhf.evaluation.best_of import pass_at_k
from rlhf.evaluation.candidates import Candidate
from rlhf.evaluation.estimates import Array, Estimate, by_prompt, is_pass_fail, mean, mean_score, share
from rlhf.evaluation.wins import Contest, contest
from rlhf.runtime.passages import COUNTS


@dataclass(frozen=True)
class Profile:
    """One model's figures. The names are those of report.json."""

    name: str
    samples: int
    reward: Estimate
    judge: Estimate
    kl: Estimate
    length: Estimate
    stopped: Estimate
    repetition: Estimate
    diversity: Estimate
    duplicates: float
    fluency: float
    perplexity: float
    missing_rewards: int
    missing_judgements: int
    components: dict[str, Estimate]
    pass_at_k: dict[str, dict[int, Estimate]]
    episodes: dict[str, Estimate]  # turns and tool calls, where there are any


@dataclass(frozen=True)
class Measured:
    """A profile, with the per-prompt values that a contrast pairs up."""

    candidate: Candidate
    profile: Profile
    repetition: Array
    diversity: Array


@dataclass(frozen=True)
class Contrast:
    """A model against the reference. Changes are paired by prompt."""

    model: Profile
    reference: Profile
    by_reward: Contest
    by_judge: Contest | None
    judge_is_reward: bool
    pass_fail: bool  # the reward is made of checks, not of learned scores
    length_change: Estimate
    repetition_change: Estimate
    diversity_change: Estimate

    @property
    def decisive(self) -> Contest:
        return self.by_judge or self.by_reward

    @property
    def scorer(self) -> str:
        return "judge" if self.by_judge else "reward"


def measure(prompts: Sequence[str], candidates: Sequence[Candidate]) -> list[Measured]:
    """Measure models together, since a score counts as pass or fail only if it is so for all of them."""
    scores = [{**candidate.components, "reward": candidate.rewards} for candidate in candidates]
    checks = {
        name
        for name in set().union(*scores)
        if is_pass_fail(np.concatenate([tables[name].ravel() for tables in scores if name in tables]))
    }
    return [
        _measure(prompts, candidate, {name: table for name, table in tables.items() if name in checks})
        for candidate, tables in zip(candidates, scores, strict=True)
    ]


def against(model: Measured, reference: Measured) -> Contrast:
    ours, theirs = model.candidate, reference.candidate
    lengths = ours.lengths, theirs.lengths
    rewards, judgements = (ours.rewards, theirs.rewards), (ours.judgements, theirs.judgements)
    checks, parts = model.profile.pass_at_k.keys(), model.profile.components.keys()
    return Contrast(
        model=model.profile,
        reference=reference.profile,
        by_reward=contest(*rewards, *lengths),
        by_judge=contest(*judgements, *lengths) if _is_judged(ours) else None,
        judge_is_reward=np.allclose(np.hstack(rewards), np.hstack(judgements), equal_nan=True),
        pass_fail="reward" in checks or (bool(parts) and parts <= checks),
        length_change=mean(by_prompt(lengths[0]) - by_prompt(lengths[1])),
        repetition_change=mean(model.repetition - reference.repetition),
        diversity_change=mean(model.diversity - reference.diversity),
    )


def _measure(prompts: Sequence[str], candidate: Candidate, checks: dict[str, Array]) -> Measured:
    texts, rewards, judgements = candidate.texts, candidate.rewards, candidate.judgements
    repetition = by_prompt(candidate.table(lambda sample: degeneration.repetition(sample.text)))
    diversity = degeneration.diversity(texts)
    profile = Profile(
        name=candidate.name,
        samples=rewards.size,
        reward=mean_score(rewards),
        judge=mean_score(judgements),
        kl=_mean_size(candidate.table(lambda sample: sample.kl)),
        length=_mean_size(candidate.lengths),
        stopped=share(by_prompt(candidate.table(lambda sample: sample.stopped))),
        repetition=share(repetition),
        diversity=share(diversity),
        duplicates=degeneration.duplicates(prompts, texts),
        fluency=float(candidate.fluency),
        perplexity=math.nan if candidate.perplexity is None else float(candidate.perplexity),
        missing_rewards=int(np.isnan(rewards).sum()),
        missing_judgements=int(np.isnan(judgements).sum()) if _is_judged(candidate) else 0,
        components={name: mean_score(table) for name, table in candidate.components.items()},
        pass_at_k={name: pass_at_k(table) for name, table in checks.items()},
        episodes=_episodes(candidate),
    )
    return Measured(candidate, profile, repetition, diversity)


def _episodes(candidate: Candidate) -> dict[str, Estimate]:
    """The mean counts, and the reward with and without a tool call that succeeded."""
    if not any(sample.counts for group in candidate.samples for sample in group):
        return {}

    def count(name: str) -> Array:
        return candidate.table(lambda sample: (sample.counts or {}).get(name, 0))

    counts = {name: count(name) for name in COUNTS}
    used = counts["tool_calls"] > counts["tool_errors"] + counts["tool_timeouts"]
    return {name: _mean_size(table) for name, table in counts.items()} | {
        "with_tool": share(by_prompt(used.astype(float))),
        "reward_with_tool": mean_score(np.where(used, candidate.rewards, np.nan)),
        "reward_without_tool": mean_score(np.where(used, np.nan, candidate.rewards)),
    }


def _mean_size(table: Array) -> Estimate:
    """The mean of something that cannot be negative."""
    estimate = mean(by_prompt(table))
    return replace(estimate, low=0.0) if estimate.low < 0 <= estimate.value else estimate


def _is_judged(candidate: Candidate) -> bool:
    return any(sample.judge is not None for group in candidate.samples for sample in group)
