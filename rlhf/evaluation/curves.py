"""Training curves, each with a line on what a healthy run looks like."""

from collections.abc import Sequence

import numpy as np

from rlhf.evaluation.charts import Chart, Series, chart
from rlhf.evaluation.estimates import Array
from rlhf.evaluation.history import History

MOST_POINTS = 100  # of a line, so that a page's size does not grow with the steps
MOST_RUNS_IN_DETAIL = 3  # with more, their single steps would hide the curves
CURVES = {
    "reward": ("Reward", "Rises, then levels off. A late, sudden jump is often an exploit being found."),
    "eval_reward": (
        "Validation reward",
        "Follows the training reward. A growing gap is overfitting.",
    ),
    "eval_judge": ("Validation judge", "Rises with the reward. A peak and then a fall is over-optimisation."),
    "loss": ("Loss", "Falls in supervised training. In RL it hovers near zero and says little."),
    "accuracy": ("Accuracy on pairs", "Climbs from 0.5. Reaching 1 early suggests memorised pairs."),
    "eval_loss": ("Validation loss", "Falls with the loss. A turn upward is memorising."),
    "eval_accuracy": ("Validation accuracy", "Climbs from 0.5, and then stays level."),
    "turns": ("Turns an episode", "Settles at what the task needs, below the limit."),
    "tool_calls": ("Tool calls an episode", "Rises with the reward, if the tool is what earns it."),
    "tool_errors": ("Tool errors an episode", "Falls as the model learns to make its calls."),
    "tool_timeouts": ("Time-outs an episode", "Stays at zero."),
    "kl": ("KL, nats a completion", "Grows from zero and flattens. Steady growth at a flat reward is wasted."),
    "kl_coef": ("KL coefficient", "Settles once the KL is near its budget."),
    "length": (
        "Length, tokens",
        "Stays level unless the task asks otherwise. A steady climb suggests padding.",
    ),
    "stopped": (
        "Share that stops",
        "Stays level or rises. A fall means that completions run into the token limit.",
    ),
    "entropy": ("Entropy", "Falls slowly. A plunge toward zero is a collapse onto a few completions."),
    "approx_kl": (
        "KL of one update",
        "Stays small, about 0.02 or less. Spikes call for a lower learning rate.",
    ),
    "clip_fraction": ("Share clipped", "Stays below about 0.2. More means that the updates are too large."),
    "value_loss": ("Value loss", "Falls early, then stays level."),
    "explained_variance": (
        "Explained variance",
        "Climbs above zero. Below zero, the critic only adds noise.",
    ),
    "equal_groups": ("Groups of equal reward", "Stays well below 1: such groups teach nothing."),
    "sampler_gap": (
        "Sampler against trainer",
        "Stays near zero: the two should agree on every log-probability.",
    ),
    "grad_norm": ("Gradient norm", "Stays within one order of magnitude, with few spikes."),
    "unscored": ("Unscored completions", "Stays at zero."),
    "learning_rate": ("Learning rate", "Follows its schedule."),
    "step_seconds": ("Seconds a step", "Stays level, or follows the length."),
}
_PART = "One part of the reward, before its weight. A flat line at zero is never earned."


def training_curves(histories: Sequence[History], colours: Sequence[str]) -> list[Chart]:
    parts = {name: (name, _PART) for each in histories for name in each.columns if name.startswith("reward/")}
    curves = {"reward": CURVES["reward"]} | parts | CURVES
    if any(len(history["reward"]) for history in histories):
        curves["loss"] = curves.pop("loss")  # in RL it says little, and goes last
    charts = []
    for name, (title, caption) in curves.items():
        logs = [history.points("step", name) for history in histories]
        logged = np.concatenate([values for _, values in logs])
        # A constant says nothing, unless it is a reward that never came.
        if not len(logged) or (np.ptp(logged) == 0 and not name.startswith("reward")):
            continue
        series = []
        for (steps, values), colour in zip(logs, colours, strict=True):
            if name.startswith("eval_") and len(steps) <= MOST_POINTS // 2:
                series.append(Series(steps, values, colour, "dots"))
            elif name == "learning_rate":
                series.append(Series(steps[_thinned(steps)], values[_thinned(steps)], colour))
            else:
                if len(logs) <= MOST_RUNS_IN_DETAIL:
                    series.append(Series(steps[shown := _extremes(values)], values[shown], colour, "faint"))
                series.append(Series(steps[_thinned(steps)], smoothed(values), colour))
        charts.append(chart(title, caption, "step", series, whole_x=True))
    return charts


def smoothed(values: Array) -> Array:
    """Means over a tenth of the steps, or a fiftieth of many. Windows narrow at the ends, which keeps a slope true."""
    centres, sums = _thinned(values), np.cumsum(np.append(0, values))
    reach = min(len(values) // 20, max(10, len(values) // 100))
    reaches = np.minimum(reach, np.maximum(np.minimum(centres, centres[::-1]), (reach + 1) // 2))
    starts, ends = np.maximum(centres - reaches, 0), np.minimum(centres + reaches + 1, len(values))
    return (sums[ends] - sums[starts]) / (ends - starts)


def _thinned(values: Array) -> np.ndarray:
    return np.linspace(0, len(values) - 1, min(len(values), MOST_POINTS)).round().astype(int)


def _extremes(values: Array) -> list[int]:
    """The indices of each stretch's lowest and highest value, so that a spike is never thinned away."""
    stretches = np.array_split(np.arange(len(values)), min(len(values), MOST_POINTS)) if len(values) else []
    return sorted({int(each[pick(values[each])]) for each in stretches for pick in (np.argmin, np.argmax)})
