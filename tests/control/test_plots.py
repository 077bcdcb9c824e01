import numpy as np
import pytest

from rlhf.control import GridWorld, Result, plot_learning_curves, plot_values
from rlhf.control.result import CurvePoint
from rlhf.errors import UserError


def test_a_value_map_puts_each_value_and_arrow_in_its_cell(tmp_path):
    figure = plot_values(GridWorld("S#G ..X"), np.arange(6) / 10, np.array([2, 0, 0, 1, 3, 0]))
    figure.savefig(tmp_path / "values.png")
    labels = {text.get_position(): text.get_text() for text in figure.axes[0].texts}
    assert (labels[0, 0], labels[1, 1], labels[2, 0]) == ("↓\n0.00", "←\n0.40", "G")
    assert figure.axes[0].images[0].get_array().tolist() == [[0.0, None, 0.2], [0.3, 0.4, 0.5]]


def test_a_learning_curve_is_a_trailing_mean():
    curve = (CurvePoint(5, 0.0), CurvePoint(9, 2.0), CurvePoint(20, 6.0))
    results = {"short": Result(np.asarray, curve, 20), "no episode ended": Result(np.asarray, (), 20)}
    line = plot_learning_curves(results, window=2).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[5, 0], [9, 1], [20, 4]]


def test_values_of_another_grid_are_refused():
    with pytest.raises(UserError, match="16 cells"):
        plot_values(GridWorld(), np.zeros(9))
