"""Range checks that name the setting at fault. Each is written so that NaN fails it."""

import math
from numbers import Integral

from rlhf.errors import UserError


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise UserError(f"{name} must be a whole number of at least 1, not {count!r}.")


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise UserError(f"{name} must be positive and finite, not {number!r}.")


def check_fractions(**fractions: float) -> None:
    for name, fraction in fractions.items():
        if not 0 <= fraction <= 1:
            raise UserError(f"{name} must be between 0 and 1, not {fraction!r}.")
