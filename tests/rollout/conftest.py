from functools import cache

import pytest

from rlhf.generation import Sampler
from rlhf.models import Policy
from tests import tiny
from tests.rollout import scripted


@pytest.fixture(scope="session")
def samplers(tmp_path_factory):
    @cache
    def get(template, family="llama"):
        return Sampler(Policy.load(scripted.save(tmp_path_factory.mktemp(template), template, family), tiny.compute()))

    return get


@pytest.fixture
def speaking(samplers, monkeypatch):
    """The sampler of a model with this template, which follows `script(sample, turn)` or a list of turns."""

    def get(template, script, family="llama"):
        sampler = samplers(template, family)
        follow = script if callable(script) else lambda sample, turn: script[turn]
        scripted.speak(monkeypatch, sampler.policy.renderer.tokenizer, follow)
        return sampler

    return get
