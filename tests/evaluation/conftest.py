"""A made-up world in which each completion's true quality is known, so an exploit can be planted."""

from collections.abc import Callable

import numpy as np
import pytest

from rlhf.evaluation import Candidate, ScoredCompletion, compare

SYLLABLES = [first + second for first in "bdfgklmnprst" for second in "aeiou"]
WORDS = np.array([first + second for first in SYLLABLES for second in SYLLABLES])


def by_quality(quality: float, words: list[str]) -> float:
    return quality


def make_model(
    seed: int,
    *,
    name: str = "model",
    quality: float = 0.0,
    length: float = 20,
    spread: float = 0.3,
    rewrite: Callable[[list[str]], list[str]] = list,
    reward: Callable[[float, list[str]], float] = by_quality,
    judge: Callable[[float, list[str]], float] | None = by_quality,
    prompts: int = 60,
    k: int = 4,
    fluency: float = 3.0,
    perplexity: float | None = 30.0,
    history: tuple = (),
) -> Candidate:
    """Scorers see a completion's words and its quality, which the judge sees with a little noise."""
    random = np.random.default_rng(seed)
    ease = np.random.default_rng(0).normal(size=prompts)

    def sample(prompt: int) -> ScoredCompletion:
        size = max(1, round(length * random.lognormal(0, spread)))
        words = rewrite(WORDS[random.integers(len(WORDS), size=size)].tolist())
        merit = quality + ease[prompt] + random.normal()
        judgement = judge and judge(merit + random.normal(0, 0.3), words)
        kl = abs(quality) * random.gamma(4, 0.5)
        return ScoredCompletion(" ".join(words), len(words), True, reward(merit, words), judgement, kl, {})

    samples = [[sample(prompt) for _ in range(k)] for prompt in range(prompts)]
    return Candidate(name, samples, perplexity, fluency, history)


def make_report(reference: Candidate, *models: Candidate, notes: dict[str, str] | None = None):
    return compare([f"prompt {row}" for row in range(len(reference.samples))], reference, models, notes or {})


@pytest.fixture
def model():
    return make_model


@pytest.fixture
def report():
    return make_report
