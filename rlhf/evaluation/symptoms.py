"""The usual reasons why a run does not learn, each from evidence in its metrics.

Much that looks alarming is harmless in a run whose reward rises: groups are equal once a task is solved, and a base
model never stops. So most symptoms are problems only in a run that is stuck, and otherwise notes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from rlhf.evaluation.course import Course
from rlhf.evaluation.history import FEWEST_STEPS, fall, noise

MOST_EQUAL_GROUPS = 0.7
MOST_CUT_OFF = 0.5
MOST_LOST = 0.1  # of completions, unscored or shortened
LEAST_KL = 0.1  # nats a completion
MOST_KL, MOST_KL_A_TOKEN = 20.0, 1.0
LEAST_ENTROPY_KEPT = 0.1
MOST_CLIPPED, MOST_CLIPPED_BY_GSPO = 0.2, 0.8  # GSPO clips whole completions in a narrow range, and so often
LEAST_EXPLAINED = 0.02
MOST_SAMPLER_GAP = 0.1
MOST_SKIPPED = 0.01
MOST_TOOL_ERRORS, MOST_TOOL_TIMEOUTS = 0.25, 0.05


@dataclass(frozen=True)
class Symptom:
    check: str
    evidence: str
    advice: str
    is_problem: bool  # or else a note


def _relapse(run: Course) -> Iterator[Symptom]:
    if run.relapse:
        step, change = run.relapse
        evidence = f"The {run.objective} was best near step {step:,}, and has since gone {run.between(change)}."
        yield Symptom("relapse", evidence, "Lower --learning-rate.", True)


def _flat_loss(run: Course) -> Iterator[Symptom]:
    held_out = run.history["eval_loss"]
    held_out_fell = len(held_out) > 1 and held_out[-1] < 0.99 * held_out[0]
    if run.is_stuck and run.gain.z < 1.2 and not (run.relapse or held_out_fell):
        advice = "Raise --learning-rate, and see with rlhf inspect that the data is read as you meant it."
        yield Symptom("flat_loss", f"The loss has not fallen in {len(run.values):,} steps.", advice, True)


def _skipped(run: Course) -> Iterator[Symptom]:
    if skipped := run.history["skipped_updates"].max(initial=0):
        evidence = f"Updates skipped for a loss or gradient that was not finite: {skipped:,.0f}."
        advice = "Lower --learning-rate, or try --precision fp32."
        yield Symptom("skipped", evidence, advice, bool(skipped > MOST_SKIPPED * len(run.history)))


def _validation(run: Course) -> Iterator[Symptom]:
    """Checks come without error bars, so their noise is taken from how smoothly they follow one another."""
    if run.is_rl:
        scores = {
            "reward": "It fits its own prompts: add data, or lower --steps.",
            "judge": "The reward is being exploited: read the completions, and set --kl-budget or raise --kl-coef.",
        }
    else:
        scores = {"loss": "It memorises its data: add data, or lower --epochs."}
    for name, advice in scores.items() if run.learns else ():
        steps, values = run.history.points("step", f"eval_{name}")
        if len(values) < 3:
            continue
        values = run.sign * values
        peak, change = fall(values, max(1, len(values) // 8), noise(values))
        # Unlike the judge, the others are on the scale of training, whose gain says what is large.
        if -change.size <= (np.ptp(values) / 2 if name == "judge" else run.gain.size / 10):
            continue
        is_clear = change.z < scipy.special.stdtrit(len(values) - 2, 0.001)
        if name == "reward":  # a check is no noisier than a step, which has fewer completions and new prompts
            is_clear = -change.size > max(run.gain.size / 4, (2 if is_clear else 4) * noise(run.values))
        if is_clear or (name != "reward" and len(values) < 8 and values[-3] > values[-2] > values[-1]):
            evidence = (
                f"Training's {run.objective} improved, but the validation {name} went {run.between(change)} "
                f"after step {steps[peak]:,.0f}{'' if is_clear else ', which may be noise'}."
            )
            yield Symptom(f"validation_{name}", evidence, advice, bool(is_clear))


def _constant(run: Course) -> Iterator[Symptom]:
    if (steps := len(run.history)) < FEWEST_STEPS:
        return
    advice = "It teaches nothing. Try it with rlhf sample, and if it is never earned, begin with SFT or easier prompts."
    for name in (name for name in run.history.columns if name.partition("/")[0] == "reward"):
        if not len(values := run.history[name]):
            yield Symptom("constant", f"{name} gave no score in {steps:,} steps.", advice, True)
        elif len(values) >= FEWEST_STEPS and np.allclose(values, values[0], rtol=1e-9, atol=0):
            if np.isclose(values[0], 0.5) and run.history.lately("equal_groups") < 1:
                continue  # it varies within groups: those of a judge that compares always average a half
            # A part that every completion earns, such as a format's, is harmless beside one that rises.
            is_problem = name == "reward" or values[0] == 0 or run.is_stuck
            yield Symptom("constant", f"{name} was {values[0]:.3g} in every step.", advice, bool(is_problem))


def _equal_groups(run: Course) -> Iterator[Symptom]:
    # With a critic, or a baseline from the whole batch, an equal group still has advantages.
    compares_groups = run.settings.get("estimator") in ("group", "leave_one_out")
    if compares_groups and (share := run.history.lately("equal_groups")) > MOST_EQUAL_GROUPS:
        evidence = f"In {share:.0%} of recent groups all rewards were equal, and such groups teach nothing."
        advice = "The prompts are too hard or too easy. Raise --samples-per-prompt, or give partial credit."
        yield Symptom("equal_groups", evidence, "The task may be solved." if run.learns else advice, run.is_stuck)


def _cut_off(run: Course) -> Iterator[Symptom]:
    if (share := 1 - run.history.lately("stopped")) > MOST_CUT_OFF:
        evidence = f"{share:.0%} of recent completions were cut off, so the reward sees unfinished text."
        yield Symptom("cut_off", evidence, "Raise --max-new-tokens, or set --no-stop-penalty.", run.is_stuck)


def _lost(run: Course) -> Iterator[Symptom]:
    batch = run.settings.get("prompts_per_step", 0) * run.settings.get("samples_per_prompt", 0)
    for name, what, advice in [
        ("unscored", "got no reward, and were left out", "Have --reward return a low score in place of None or NaN."),
        ("shortened_for_reward", "were shortened for a reward model", "Lower --max-length or --max-new-tokens."),
    ]:
        if batch and (count := run.history.total(name)):
            share = count / (batch * len(run.history))
            yield Symptom(name, f"{count:,.0f} completions ({share:.1%}) {what}.", advice, share > MOST_LOST)


def _kl(run: Course) -> Iterator[Symptom]:
    kl, values, budget = run.history.lately("kl"), run.history["kl"], run.settings.get("kl_budget")
    has_signal = not run.history.lately("equal_groups") > 0.95  # or else that is why nothing moves
    if abs(kl) < min(LEAST_KL, (budget or 1) / 10) and run.is_stuck and has_signal:
        evidence = f"The KL is {kl:.2g} nats after {len(values):,} steps: the model has hardly moved."
        yield Symptom("kl_still", evidence, "Raise --learning-rate, or lower --kl-coef.", True)
    elif budget and kl > 2 * budget and len(values) >= FEWEST_STEPS:
        evidence = f"The KL is {kl:.3g} nats, against a budget of {budget:g}."
        yield Symptom("kl_explodes", evidence, "Lower --learning-rate.", True)
    elif not budget and kl > MOST_KL and (each := kl / run.history.lately("length")) > MOST_KL_A_TOKEN:
        evidence = f"The KL is {kl:.3g} nats, or {each:.2g} a token: the reference would never write such text."
        yield Symptom("kl_explodes", evidence, "Lower --learning-rate, and set --kl-budget or raise --kl-coef.", True)


def _entropy(run: Course) -> Iterator[Symptom]:
    values, now = run.history["entropy"], run.history.lately("entropy")
    if len(values) >= FEWEST_STEPS and now < LEAST_ENTROPY_KEPT * (start := values[:3].mean()):
        evidence = f"Entropy fell from {start:.2g} to {now:.2g} nats a token: the model has stopped exploring."
        advice = "Unless the task is solved, lower --learning-rate, or raise --kl-coef or --entropy-coef."
        yield Symptom("entropy", evidence, advice, not run.learns)


def _clipping(run: Course) -> Iterator[Symptom]:
    most = MOST_CLIPPED if run.settings.get("ratio", "token") == "token" else MOST_CLIPPED_BY_GSPO
    if (share := run.history.lately("clip_fraction")) > most:
        evidence = f"{share:.0%} of recent tokens were clipped, and gave no gradient."
        yield Symptom("clipping", evidence, "Lower --learning-rate, --update-epochs or --minibatches.", run.is_stuck)


def _critic(run: Course) -> Iterator[Symptom]:
    if (explained := run.history.lately("explained_variance")) < LEAST_EXPLAINED and run.is_stuck:
        evidence = f"The critic explains nothing of the returns: its explained variance is {explained:.2f}."
        trusted = run.settings.get("gae_lambda", 1) < 1  # at 1, a poor critic adds noise and no bias
        advice = "Raise --gae-lambda to 1." if trusted else "Try --critic separate, or rlhf grpo, which needs none."
        yield Symptom("critic", evidence, advice, trusted or explained < -0.5)


def _sampler_gap(run: Course) -> Iterator[Symptom]:
    if (gap := run.history.lately("sampler_gap")) > MOST_SAMPLER_GAP:
        evidence = f"The sampler's and the trainer's log-probabilities differ by {gap:.2g} nats a token."
        yield Symptom("sampler_gap", evidence, "Try --precision fp32, and then --no-speedups.", True)


def _tools(run: Course) -> Iterator[Symptom]:
    history = run.history
    if run.settings.get("tools") and len(history) >= FEWEST_STEPS and history.lately("tool_calls") == 0:
        advice = "Show calls in the prompt or in SFT, and see that --reward favours episodes with them."
        yield Symptom("no_tool_calls", "No recent episode called a tool.", advice, True)
    calls = history.lately("tool_calls")
    attempts, unit = (calls, "call") if calls > 0 else (history.lately("turns"), "turn")
    if attempts and (share := history.lately("tool_timeouts") / attempts) > MOST_TOOL_TIMEOUTS:
        yield Symptom("tool_timeouts", f"{share:.0%} of recent {unit}s timed out.", "Raise --tool-timeout.", True)
    if attempts and (share := history.lately("tool_errors") / attempts) > MOST_TOOL_ERRORS:
        advice = "Read the errors in the transcripts, and mend the tool or the docstring that the model reads."
        is_problem = run.is_stuck or (share > 0.9 and len(history) >= FEWEST_STEPS)
        yield Symptom("tool_errors", f"{share:.0%} of recent {unit}s ended in an error.", advice, is_problem)


SUPERVISED_CHECKS = (_skipped, _relapse, _flat_loss, _validation)
RL_CHECKS = (
    *(_constant, _lost, _tools, _equal_groups, _cut_off),  # what the reward is given, and what it gives
    *(_skipped, _sampler_gap, _relapse, _kl, _entropy, _clipping, _critic, _validation),
)
