"""A line of the sanity table."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Outcome:
    name: str
    expected: str
    measured: str
    passed: bool

    @classmethod
    def at_most(cls, name: str, measured: float, limit: float, unit: str = "") -> Self:
        return cls(name, f"≤ {limit:g}{unit}", f"{measured:.2g}{unit}", measured <= limit)
