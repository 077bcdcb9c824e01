"""Watches an RL run: validates it on held-out prompts, chooses its weights, and stops it if it cannot learn."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf import data
from rlhf.commands.evaluator import Evaluated, Evaluator
from rlhf.commands.rewards import compared_with
from rlhf.config.schema import OnlineSettings
from rlhf.core.masked import finite_mean
from rlhf.rewards.total import WeightedReward
from rlhf.runs.identity import code_of
from rlhf.runs.lineage import Lineage
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runs.seen import hashes_seen, unseen
from rlhf.runs.trainer import NothingToLearn
from rlhf.runtime.checkpoints import State
from rlhf.runtime.migrations import chosen_check
from rlhf.train.language import PromptSource
from rlhf.train.online import OnlineLoop
from rlhf.train.selection import Choice, Selection, Validation

CHOSEN = "chosen/model."  # begins the keys of the chosen weights in a checkpoint

_MOST_PROMPTS = 64
_FEWEST_PROMPTS = 3  # with fewer, validating the last step could show almost nothing
_COMPLETIONS, _MOST_COMPLETIONS_A_PROMPT = 128, 16  # of a validation
_SAMPLES_LOGGED = 4  # of a step
_STEPS_TO_VARY, _COMPLETIONS_TO_VARY = 10, 256  # a reward that has not varied after both counts as constant
_STEPS_OF_A_TRIAL = 4  # a run this short tests the setup, and cannot tell a constant reward from a rare one
_FEW_STOPPED = 0.1


def validation_prompts(
    run: Run[OnlineSettings], trained_on: list[data.EncodedPrompt], held_out: list[data.EncodedPrompt], before: Lineage
) -> list[data.EncodedPrompt]:
    """Half of the held-out prompts choose the weights, and the other half stay untouched for the report."""
    settings, kind = run.settings, "that training did not see"
    prompts = data.split(held_out, settings.held_out / 2)[0]
    if settings.eval_data:  # which only a recipe's report reads
        prompts = held_out[::2] if run.chained else held_out
    prompts = prompts and unseen(prompts, before.seen | hashes_seen(trained_on))
    if not prompts and (settings.judge or settings.kl_budget):
        prompts, kind = trained_on, "that are also trained on, as too few others were left"
    elif before.unrecorded:
        kind = f"that this run did not train on, though {', '.join(before.unrecorded)} may have"
    more = f" of {len(prompts)}" * (len(prompts) > _MOST_PROMPTS)
    if prompts := prompts[:_MOST_PROMPTS]:
        run.notes["validation"] = note = f"{len(prompts)}{more} prompts {kind}"
        run.say(f"validation uses {note}")
    elif settings.eval_data:
        run.say("nothing is validated, as training sees the prompts of eval_data too")
    return prompts


class RLMonitor:
    def __init__(
        self,
        run: Run[OnlineSettings],
        source: PromptSource,
        loop: OnlineLoop[data.Transcript],
        judge: WeightedReward | None,
        prompts: Sequence[data.EncodedPrompt],
    ) -> None:
        self.run, self.source, self.loop, self.prompts = run, source, loop, prompts
        count = min(_MOST_COMPLETIONS_A_PROMPT, _COMPLETIONS // max(len(prompts), 1))
        self._evaluator = Evaluator(source.reference, source.task, judge, count, run.cluster)
        self._lacks_opponents = any(each and each.compares for each in (source.task.reward, judge))
        weights = source.agent.policy.weights.trainable
        self.selection = Selection(weights, loop.pull, self._measure, run.settings.kl_budget)
        self._code_changed_after: list[int] = []
        self._said_cut_off = False
        self._watched_from = 0  # the step since which `source.constant` holds

    def samples(self) -> list[dict[str, Any]]:
        shown = [each for group in self.source.latest[:1] for each in group[:_SAMPLES_LOGGED]]
        return [{"step": self.loop.steps_done, **each.record()} for each in shown]

    def after_step(self, step: int) -> dict[str, float]:
        self._warn_of_cut_off(step)
        self._require_signal(step)
        return self._validate(step, is_last=step == self.run.settings.steps)

    def adopt_choice(self) -> tuple[Summary, Sequence[data.EncodedPrompt]]:
        """Gives the policy the chosen weights. Returns the run's closing figures, and the prompts that chose them."""
        selection, steps, constant = self.selection, self.loop.steps_done, self.source.constant
        if not any(each.step == steps for each in selection.choice.history):
            self._validate(steps, is_last=True)  # that step was not known to be the last, or was made with other code
        why = "the last step; too few prompts were held out to compare it with the start"
        summary: Summary = {"steps": steps, "exported_step": steps, "exported_because": why}
        summary |= {"steps_planned": self.run.settings.steps} if steps < self.run.settings.steps else {}
        if validated := bool(selection.choice.history):
            selection.adopt()
            chosen = selection.choice.chosen
            summary |= {"exported_step": chosen.step, "exported_because": selection.reason(steps)}
            summary |= {"change_scaled_by": chosen.shrink} if 0 < chosen.shrink < 1 else {}
            summary |= self._figures(chosen, "validation")
        if "reward" in constant:
            summary["exported_because"] = (
                f"the reward never varied, so it taught nothing; {summary['exported_because']}"
            )
        remarks = {"never_varied": sorted(constant), "code_changed_after_steps": self._code_changed_after}
        return summary | {name: value for name, value in remarks.items() if value}, self.prompts if validated else []

    def _validate(self, step: int, *, is_last: bool) -> dict[str, float]:
        settings = self.run.settings
        worth_it = len(self.prompts) >= _FEWEST_PROMPTS or settings.judge or settings.kl_budget
        due = step % settings.eval_every == 0 or (is_last and (worth_it or step > settings.eval_every))
        if not (self.prompts and due):
            return {}
        if self._lacks_opponents:  # a rubric that compares does so with the starting model's completions
            with self.selection.at_start():
                groups = self._evaluate(compared_with(self._evaluator, []))
            self._evaluator, self._lacks_opponents = compared_with(self._evaluator, groups), False
        return self._figures(self.selection.validate(step), "eval")

    def _evaluate(self, evaluator: Evaluator) -> list[list[Evaluated]]:
        """Every validation uses the same random numbers, so that they differ mostly by their weights."""
        return evaluator(self.source.sampler, self.prompts, range(len(self.prompts)), self.run.settings.seed)

    def _measure(self, step: int, shrink: float) -> Validation:
        groups = self._evaluate(self._evaluator)
        flat = [each for group in groups for each in group]
        return Validation(
            step,
            shrink,
            [finite_mean([e.episode.score.total - self.source.penalty(e.episode) for e in group]) for group in groups],
            reward=finite_mean([each.episode.score.total for each in flat]),
            judge=finite_mean([math.nan if each.judge is None else each.judge for each in flat]),
            kl=finite_mean([each.kl for each in flat]),
        )

    def _figures(self, validation: Validation, prefix: str) -> dict[str, float]:
        names = ("reward", "kl", "judge") if self.run.settings.judge else ("reward", "kl")
        return {f"{prefix}_{name}": getattr(validation, name) for name in names}

    def _warn_of_cut_off(self, step: int) -> None:
        limits = [each.limit for group in self.source.latest for each in group]  # none after a resume
        if limits and limits.count(None) <= _FEW_STOPPED * len(limits) and not self._said_cut_off:
            self._said_cut_off, limit = True, statistics.mode(filter(None, limits))
            self.run.say(
                f"{limits.count(limit)} of {len(limits)} completions in step {step} were cut off at {limit} "
                f"({getattr(self.run.settings, limit)}), so the reward sees unfinished text"
            )

    def _require_signal(self, step: int) -> None:
        """Stops a run whose reward never varies, and names any part of it that does not."""
        run, settings, reward = self.run, self.run.settings, self.source.task.reward
        count = settings.prompts_per_step * settings.samples_per_prompt
        step, steps = step - self._watched_from, settings.steps - self._watched_from
        if count < 2 or step != min(steps, max(_STEPS_TO_VARY, -(-_COMPLETIONS_TO_VARY // count))):
            return
        alike = f"all completions of a {'prompt' if settings.samples_per_prompt > 1 else 'step'} the same score"
        if "reward" in self.source.constant and step > _STEPS_OF_A_TRIAL:
            raise NothingToLearn(
                f"the reward {' + '.join(reward.names) if reward else 'of the environment'} gave {alike}, in each of "
                f"{step} steps, so there is nothing to learn from. See {run.out / 'samples.jsonl'}. If good "
                "completions are rare, raise prompts_per_step, samples_per_prompt or max_new_tokens"
                + (", and choose another --out." if run.saved_step else ".")
            )
        for name in sorted(self.source.constant):
            run.say(f"{name} has given {alike}, so it teaches nothing")

    def state_dict(self) -> State:
        choice = self.selection.choice
        return {CHOSEN + name: weight for name, weight in choice.weights.items()} | {
            "chosen": asdict(choice.chosen),
            "checks": [*map(asdict, choice.history)],
            "validated_on": sorted(hashes_seen(self.prompts if choice.history else ())),
            "code": code_of(self.run.identity),
            "code_changed_after": self._code_changed_after,
            "constant": sorted(self.source.constant),
            "watched_from": self._watched_from,
        }

    def load_state_dict(self, state: State) -> None:
        """Scores are compared only with others from the same code. Those of format 1 may be the judge's."""
        weights = {key.removeprefix(CHOSEN): each.clone() for key, each in state.items() if key.startswith(CHOSEN)}
        self.source.constant, self._watched_from = set(state.get("constant", ())), state.get("watched_from", 0)
        self._code_changed_after = state.get("code_changed_after", [])
        if state.get("code") == code_of(self.run.identity):
            history = tuple(Validation(**each) for each in state["checks"])
            self.selection.choice = Choice(Validation(**state["chosen"]), weights, history)
            return
        if "code" in state:
            self._code_changed_after.append(state["step"])
            self.run.say("the code of the reward or judge has changed, so its earlier scores choose no weights")
        if chosen := state.get("chosen") or chosen_check(state["checks"], self.run.settings.kl_budget):
            self.selection.choice = Choice(Validation(int(chosen["step"]), chosen["shrink"]), weights)
