"""The one online loop: collect, assign credit, update. It never asks which algorithm or agent it runs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic

import numpy as np
import torch

from rlhf.algorithms import Algorithm
from rlhf.core import masked
from rlhf.core.losses import k3, loss_weights
from rlhf.errors import UserError
from rlhf.runtime.checkpoints import State
from rlhf.train.credit import Credit, assign_credit, episode_scores, score_spread
from rlhf.train.experience import Agent, Batch, Decisions, Experience, Source, Trace
from rlhf.train.kl_control import KLControl
from rlhf.train.objective import online_term
from rlhf.train.update import Term, Updater

_MOST_DRAWS = 4  # a step, when dynamic sampling looks for groups whose rewards differ


class OnlineLoop(Generic[Trace]):
    """Call `step` for each round of experience. `extra_terms(step)` adds another loss to every update.

    `pull(factor)` multiplies the policy's change from the reference by a factor, for a KL budget.
    """

    def __init__(
        self,
        agent: Agent[Trace],
        source: Source[Trace],
        algorithm: Algorithm,
        updater: Updater,
        *,
        kl: KLControl | None = None,
        seed: int = 0,
        extra_terms: Callable[[int], Iterable[Term]] | None = None,
        pull: Callable[[float], None] = lambda factor: None,
    ) -> None:
        self.agent, self.source, self.algorithm, self.updater = agent, source, algorithm, updater
        self.kl, self.seed, self.extra_terms, self.pull = kl or KLControl(), seed, extra_terms, pull
        self.steps_done = self.draws = 0

    @property
    def updates_a_step(self) -> int:
        return self.algorithm.update_epochs * self.algorithm.minibatches

    @property
    def most_draws(self) -> int:
        """In a step."""
        return _MOST_DRAWS if self.algorithm.dynamic_sampling else 1

    def step(self) -> dict[str, float]:
        episodes, draws, metrics = self._collect()
        if episodes:
            started = time.perf_counter()
            batch = Batch.of(episodes)
            if self.kl.budget and not self.kl.coef:
                self.kl = self.kl.started(score_spread(batch, self.algorithm))
            credit = assign_credit(batch, self.algorithm, self.kl.coef)
            if rows := [row for row, episode in enumerate(episodes) if not episode.masked]:
                taken = rows, batch.mask.shape[1], batch.mask.device
                metrics |= self._update([episodes[row].trace for row in rows], batch.take(*taken), credit.take(*taken))
            metrics["entropy"] = -masked.mean(batch.logprobs, batch.mask).item()
            if self.algorithm.needs_critic:
                explained = masked.explained_variance(batch.values, credit.value_targets, batch.mask)
                metrics["explained_variance"] = explained.item()
            metrics |= {"kl_coef": self.kl.coef, "update_seconds": time.perf_counter() - started}
            if self.kl.budget:
                metrics["kl_pull"] = self._steer(batch)
        self.steps_done += 1
        self.draws += draws
        return metrics

    def _steer(self, batch: Batch) -> float:
        """Holds the policy to the KL budget. Returns the factor by which its change was pulled back."""
        log_ratios = masked.keep(batch.logprobs - batch.reference_logprobs, batch.mask)
        # k3 has the mean of the log-ratio and far less noise, but for a rare huge value. So a pull needs both.
        plain, kl = (each.sum(1).mean().item() for each in (log_ratios, k3(-log_ratios)))
        if (factor := self.kl.pull(min(plain, kl), self.steps_done)) < 1:
            self.pull(factor)
        self.kl = self.kl.after(kl)
        return factor

    def _collect(self) -> tuple[list[Experience[Trace]], int, dict[str, float]]:
        """The episodes to learn from, the draws that they took, and metrics of the first draw before any filtering."""
        rollout = self.source.collect(self.draws)
        groups, draws = _scored_groups(rollout.episodes), 1
        if not groups:
            raise UserError(f"no reply of step {self.steps_done + 1} got a reward: each was None or NaN")
        metrics = rollout.metrics | {"unscored": len(rollout.episodes) - sum(map(len, groups))}
        if any(len(group) > 1 for group in groups):
            metrics["equal_groups"] = 1 - len(self._varied(groups)) / len(groups)

        if self.algorithm.dynamic_sampling:
            wanted, groups = len(groups), self._varied(groups)
            while len(groups) < wanted and draws < _MOST_DRAWS:
                groups += self._varied(_scored_groups(self.source.collect(self.draws + draws).episodes))
                draws += 1
            groups, metrics["draws"] = groups[:wanted], draws
        episodes = [replace(episode, group=number) for number, group in enumerate(groups) for episode in group]
        return episodes, draws, metrics

    def _varied(self, groups: list[list[Experience[Trace]]]) -> list[list[Experience[Trace]]]:
        """The groups in which some episode did better than another."""
        batch = Batch.of([episode for group in groups for episode in group]) if groups else None
        scores = iter(episode_scores(batch, self.algorithm.discount).tolist() if batch else ())
        return [group for group in groups if len({next(scores) for _ in group}) > 1]

    def _update(self, traces: Sequence[Trace], batch: Batch, credit: Credit) -> dict[str, float]:
        metrics: dict[str, float] = {}
        history: dict[str, list[float]] = defaultdict(list)
        target_kl = self.algorithm.target_kl
        minibatches = self._minibatches(batch)
        # Later updates measure movement from the trainer's own log-probabilities, which round unlike the sampler's.
        old = replace(batch, logprobs=batch.logprobs.clone())
        for rows in minibatches[1:]:
            self.updater.retry(partial(self._score_again, traces, old, rows))
        for update, rows in enumerate(minibatches * self.algorithm.update_epochs):
            sums = self.updater.accumulate(partial(self._terms, traces, batch, old, credit, rows, update == 0))
            decisions = max(int(batch.mask[rows].sum()), 1)
            kl, gap = sums.pop("kl") / len(rows), sums.pop("sampler_gap") / decisions
            if update == 0:
                metrics |= {"kl": kl, "sampler_gap": gap}
            sums["approx_kl"] /= decisions
            sums["clip_fraction"] /= decisions
            if target_kl is not None and sums["approx_kl"] > target_kl:
                break
            sums["grad_norm"] = self.updater.apply(self.steps_done, sums["loss"])
            metrics["updates"] = update + 1
            for name, value in sums.items():
                history[name].append(value)
        return metrics | {name: statistics.fmean(values) for name, values in history.items()}

    def _minibatches(self, batch: Batch) -> list[list[int]]:
        """Shuffles whole groups, so that their episodes still share a prompt's work.

        Every epoch has the same minibatches, since rounding depends on the rows that run together.
        """
        random, groups = np.random.default_rng([self.seed, self.steps_done]), batch.groups.numpy()
        order = np.argsort(random.permutation(groups.max() + 1)[groups], kind="stable")
        return [sorted(rows.tolist()) for rows in np.array_split(order, min(self.algorithm.minibatches, len(order)))]

    @torch.no_grad()
    def _score_again(self, traces: Sequence[Trace], old: Batch, rows: list[int]) -> None:
        for piece in self.agent.micro_batches([traces[row] for row in rows]):
            taken = [rows[position] for position in piece]
            _note_logprobs(old, taken, self.agent.evaluate([traces[row] for row in taken], entropies=False))

    def _terms(
        self, traces: Sequence[Trace], batch: Batch, old: Batch, credit: Credit, rows: list[int], on_policy: bool
    ) -> Iterator[Term]:
        weights = loss_weights(batch.mask[rows], self.algorithm.reduction, self.source.horizon)
        for piece in (pieces := self.agent.micro_batches([traces[row] for row in rows])):
            taken = [rows[position] for position in piece]
            decisions = self.agent.evaluate([traces[row] for row in taken], entropies=self.algorithm.entropy_coef > 0)
            if on_policy and self.algorithm.update_epochs > 1:
                _note_logprobs(old, taken, decisions)
            columns, device = int(batch.mask[taken].sum(1).max()), decisions.logprobs.device
            term = online_term(
                decisions,
                (batch if on_policy else old).take(taken, columns, device),
                credit.take(taken, columns, device),
                weights[list(piece), :columns].to(device),
                self.algorithm,
                self.kl.coef,
                on_policy,
            )
            yield replace(term, is_last=piece is pieces[-1] and not self.extra_terms)
        yield from self.extra_terms(self.steps_done) if self.extra_terms else ()

    def state_dict(self) -> State:
        """All that a resume needs: every random choice is a function of these."""
        return {"step": self.steps_done, "draws": self.draws, **self.kl.state_dict(), **self.updater.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.updater.load_state_dict(state)
        self.steps_done, self.draws, self.kl = state["step"], int(state["draws"]), self.kl.with_state(state)


def _note_logprobs(batch: Batch, rows: list[int], decisions: Decisions) -> None:
    batch.logprobs[rows] = masked.unflatten(decisions.logprobs.detach().cpu(), batch.mask[rows])


def _scored_groups(episodes: Sequence[Experience[Trace]]) -> list[list[Experience[Trace]]]:
    groups = defaultdict(list)
    for episode in episodes:
        if episode.rewards.isfinite().all():
            groups[episode.group].append(episode)
    return list(groups.values())
