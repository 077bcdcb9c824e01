"""Settings that change as training goes on."""

from dataclasses import dataclass

from rlhf.control.validation import check_fractions


@dataclass(frozen=True)
class Decay:
    """A straight line from `start` to `end` over the first `fraction` of training, then `end`."""

    start: float
    end: float
    fraction: float = 1.0

    def __post_init__(self) -> None:
        check_fractions(start=self.start, end=self.end, fraction=self.fraction)


def value_at(setting: float | Decay, progress: float) -> float:
    """A constant or decaying `setting`, when the share `progress` of training is done."""
    if not isinstance(setting, Decay):
        return setting
    if progress >= setting.fraction:
        return setting.end
    return setting.start + (setting.end - setting.start) * progress / setting.fraction
