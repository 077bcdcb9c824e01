import numpy as np
import pytest

from rlhf.evaluation import curves
from rlhf.evaluation.history import History


def drawn(monkeypatch, *histories):
    monkeypatch.setattr(curves, "chart", lambda title, caption, label, series, whole_x: (title, series))
    return dict(curves.training_curves(histories, ["red"] * len(histories)))


def test_a_long_log_is_thinned_without_losing_a_spike_or_bending_a_slope(monkeypatch):
    steps = np.arange(1.0, 100_001)
    history = History({"step": steps, "reward": steps / 1000, "grad_norm": np.where(steps == 54_321, 500.0, 1.0)})
    charts = drawn(monkeypatch, history)
    assert all(len(series.x) <= 2 * curves.MOST_POINTS for chart in charts.values() for series in chart)
    faint, bold = charts["Gradient norm"][0], charts["Reward"][1]
    assert (faint.x[faint.y.argmax()], faint.y.max()) == (54_321, 500)
    assert bold.y == pytest.approx(bold.x / 1000, abs=0.3)


def test_each_part_of_a_reward_is_drawn_even_if_constant_or_in_one_run_only(monkeypatch):
    lines = [{"step": step, "reward": step, "kl_coef": 0.05} for step in range(3)]
    with_part = History.of([line | {"reward/format": 0} for line in lines])
    assert list(drawn(monkeypatch, History.of(lines), with_part, History({}))) == ["Reward", "reward/format"]
