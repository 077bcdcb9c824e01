"""The plots of the before-and-after report, each with a line on what healthy looks like."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import scipy

from rlhf.evaluation.best_of import BestOfN
from rlhf.evaluation.candidates import Candidate
from rlhf.evaluation.charts import COLOURS, GREY, Chart, Series, chart, estimates
from rlhf.evaluation.estimates import Array
from rlhf.evaluation.measures import Contrast

MAX_POINTS = 300
CURVES = {
    "reward": ("Reward", "Rises, then levels off. A late, sudden jump is often an exploit being found."),
    "eval_reward": (
        "Validation reward",
        "Follows the training reward. A growing gap is overfitting.",
    ),
    "eval_judge": ("Validation judge", "Rises with the reward. A peak and then a fall is over-optimisation."),
    "kl": ("KL, nats a reply", "Grows from zero and flattens. Steady growth at a flat reward is wasted."),
    "kl_coef": ("KL coefficient", "Settles once the KL is near its budget."),
    "length": (
        "Length, tokens",
        "Stays level unless the task asks otherwise. A steady climb suggests padding.",
    ),
    "stopped": (
        "Share that stops",
        "Stays level or rises. A fall means that replies run into the token limit.",
    ),
    "entropy": ("Entropy", "Falls slowly. A plunge toward zero is a collapse onto a few replies."),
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
    "loss": ("Loss", "Falls in supervised training. In RL it hovers near zero and says little."),
    "accuracy": ("Accuracy on pairs", "Climbs from 0.5. Reaching 1 early suggests memorised pairs."),
}
TRADEOFFS = {
    "reward": "Up and to the left is better: more reward for less drift. Best-of-n is a strong mark to meet.",
    "judge": "Rises as the reward does. If it turns down while the reward climbs, training went too far.",
}


def model_colours(count: int) -> list[str]:
    return list(islice(cycle(COLOURS), count))


def tradeoffs(
    reference: Candidate,
    models: Sequence[Candidate],
    contrasts: Sequence[Contrast],
    best: Sequence[BestOfN],
) -> list[Chart]:
    """Reward and judge against KL, beside best-of-n from the reference, and the spread of lengths."""
    charts = []
    for score, caption in TRADEOFFS.items():
        if not any(getattr(contrast.model, score) for contrast in contrasts):
            continue
        series = [Series([p.kl for p in best], [getattr(p, score).value for p in best], GREY, "dashed-dots")]
        for model, contrast, colour in zip(models, contrasts, model_colours(len(models)), strict=True):
            kl, training = _logged(model, "kl", score)
            held_out_kl, held_out = _logged(model, "eval_kl", f"eval_{score}")
            final = getattr(contrast.model, score)
            series += [
                Series(_thin(_smooth(kl)), _thin(_smooth(training)), colour, "faint"),
                Series(held_out_kl, held_out, colour, "dots"),
                estimates([(contrast.model.kl.value, final)], colour, "diamond"),
            ]
        charts.append(chart(f"{score.capitalize()} against KL", caption, "KL to the reference, nats", series))
    return [*charts, _lengths(reference, models)]


def training_curves(models: Sequence[Candidate]) -> list[Chart]:
    charts = []
    for key, (title, caption) in CURVES.items():
        logs = [_logged(model, "step", key) for model in models]
        values = np.concatenate([log[1] for log in logs])
        # A constant says nothing, unless it is a reward that never came.
        if not len(values) or (np.ptp(values) == 0 and key != "reward"):
            continue
        series = []
        for (steps, logged), colour in zip(logs, model_colours(len(models)), strict=True):
            if key.startswith("eval_"):
                series.append(Series(steps, logged, colour, "dots"))
            else:
                series.append(Series(steps, logged, colour, "faint"))
                series.append(Series(_thin(steps), _thin(_smooth(logged)), colour))
        charts.append(chart(title, caption, "step", series, whole_x=True))
    return charts


def _lengths(reference: Candidate, models: Sequence[Candidate]) -> Chart:
    tokens = _thin(np.arange(max(each.lengths.max() for each in (reference, *models)) + 2))

    def shares(candidate: Candidate) -> Array:
        lengths = np.sort(candidate.lengths, axis=None)
        return np.searchsorted(lengths, tokens, side="right") / len(lengths)

    colours = model_colours(len(models))
    series = [Series(tokens, shares(model), colour) for model, colour in zip(models, colours, strict=True)]
    series.append(Series(tokens, shares(reference), GREY, "dashed"))
    caption = "Close to the reference's curve unless the task asks otherwise. A cliff marks the token limit."
    return chart("Share of replies up to a length", caption, "tokens", series, whole_x=True)


def _logged(model: Candidate, x: str, y: str) -> Array:
    """[2, steps]: two metrics, at the steps that have both."""
    points = np.array([(line.get(x), line.get(y)) for line in model.history], dtype=float).reshape(-1, 2)
    return points[np.isfinite(points).all(axis=1)].T


def _smooth(values: Array) -> Array:
    return scipy.ndimage.uniform_filter1d(values, len(values) // 20 * 2 + 1, mode="reflect")


def _thin(values: Array) -> Array:
    return values[np.linspace(0, len(values) - 1, min(len(values), MAX_POINTS)).round().astype(int)]
