import pytest

from rlhf.control.schedule import Decay, value_at
from rlhf.errors import UserError


def test_a_decay_falls_in_a_line_and_then_holds():
    decay = Decay(1.0, 0.2, fraction=0.5)
    assert [value_at(decay, progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx([1, 0.6, 0.2, 0.2])


def test_a_decay_below_zero_is_refused():
    with pytest.raises(UserError, match="end"):
        Decay(1.0, -0.1)
