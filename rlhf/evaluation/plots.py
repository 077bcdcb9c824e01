"""The plots of the before-and-after report, each with a line on what healthy looks like."""

from collections.abc import Sequence

import numpy as np

from rlhf.evaluation.best_of import BestOfN
from rlhf.evaluation.candidates import Candidate
from rlhf.evaluation.charts import GREY, Chart, Series, chart, estimates, palette
from rlhf.evaluation.curves import smoothed
from rlhf.evaluation.estimates import Array
from rlhf.evaluation.history import History
from rlhf.evaluation.measures import Contrast

TRADEOFFS = {
    "reward": "Up and to the left is better: more reward for less drift. Best-of-n is a strong mark to meet.",
    "judge": "Rises as the reward does. If it turns down while the reward climbs, training went too far.",
}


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
        for model, contrast, colour in zip(models, contrasts, palette(len(models)), strict=True):
            history = History.of(model.history)
            kl, training = history.points("kl", score)
            final = getattr(contrast.model, score)
            series += [
                Series(smoothed(kl), smoothed(training), colour, "faint"),
                Series(*history.points("eval_kl", f"eval_{score}"), colour, "dots"),
                estimates([(contrast.model.kl.value, final)], colour, "diamond"),
            ]
        charts.append(chart(f"{score.capitalize()} against KL", caption, "KL to the reference, nats", series))
    return [*charts, _lengths(reference, models)]


def _lengths(reference: Candidate, models: Sequence[Candidate]) -> Chart:
    longest = max(each.lengths.max() for each in (reference, *models))
    tokens = np.unique(np.linspace(0, longest + 1, 300).round())

    def shares(candidate: Candidate) -> Array:
        lengths = np.sort(candidate.lengths, axis=None)
        return np.searchsorted(lengths, tokens, side="right") / len(lengths)

    colours = palette(len(models))
    series = [Series(tokens, shares(model), colour) for model, colour in zip(models, colours, strict=True)]
    series.append(Series(tokens, shares(reference), GREY, "dashed"))
    caption = "Close to the reference's curve unless the task asks otherwise. A cliff marks the token limit."
    return chart("Share of completions up to a length", caption, "tokens", series, whole_x=True)
