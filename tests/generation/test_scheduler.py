"""A completion depends on its prompt and seed alone, and after an update on the new weights."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.generation import Sampler
from rlhf.generation.decoder import Capacity, Decoder
from rlhf.generation.requests import Request, SamplingParams
from rlhf.generation.scheduler import Scheduler
from rlhf.models import Policy
from tests import tiny

STOPS = list(range(20))
prompts = st.lists(st.integers(30, 31), min_size=1, max_size=14).map(tuple)
requests = st.lists(st.builds(Request, prompts, st.integers(0, 3), st.integers(1, 20)), min_size=1, max_size=12)


def scheduler_for(sampler, rows=4, slots=200):
    """With the kernels that this device's sampler uses."""
    params = SamplingParams(1.0, sampler.policy.renderer.stop_ids)
    return Scheduler(Decoder(sampler.policy, Capacity(rows, slots, 64, 40), params, sampler.kernels))


def step(scheduler):
    outputs = scheduler.step()
    for number in outputs:
        scheduler.release(number)
    return outputs


@pytest.fixture(scope="module")
def samplers(model):
    return cache(lambda family: Sampler(Policy.load(model(family, stops=STOPS), tiny.compute(tokens=16))))


@torch.no_grad()
def by_transformers(model, request, ids=()):
    """Goes on from `ids` with no cache, taking the token at which the probabilities add up to each random number."""
    for uniform in request.uniforms()[len(ids) :]:
        logits = model(torch.tensor([request.prompt + ids], device=tiny.DEVICE)).logits[0, -1]
        ids += (int((logits.double().softmax(0).cumsum(0) < float(uniform)).sum()),)
        if ids[-1] in STOPS:
            break
    return ids


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@settings(max_examples=20)
@given(requests, st.integers(1, 6), st.integers(34, 120), st.integers(0, 3))
def test_a_completion_does_not_depend_on_its_batch_its_slots_or_when_it_joined(
    model, samplers, family, requests, rows, slots, steps_between
):
    scheduler, outputs, stock = scheduler_for(samplers(family), rows, slots), {}, tiny.stock(model(family, stops=STOPS))
    for request in requests:
        scheduler.add(request)
        for _ in range(steps_between):
            outputs |= step(scheduler)
    while scheduler.busy:
        outputs |= step(scheduler)
    assert [outputs[number].ids for number in range(len(requests))] == [by_transformers(stock, r) for r in requests]
    assert scheduler._cache.free == slots


def test_requests_with_a_common_prefix_list_the_same_slots(samplers):
    scheduler = scheduler_for(samplers("gpt2"))
    for prompt in [(30, 31, 32), (30, 31, 32), (30, 31, 33, 34)]:
        scheduler.add(Request(prompt, 1, 10))
    assert not scheduler.step()
    assert 200 - scheduler._cache.free == 5 + 3 * 10


def test_a_long_completion_does_not_hold_up_the_queue(model):
    scheduler, order = scheduler_for(Sampler(Policy.load(model(stops=[2]), tiny.compute())), rows=2), []
    for new_tokens in (40, 2, 2, 2):
        scheduler.add(Request((5, 6), 0, new_tokens))
    while scheduler.busy:
        order += step(scheduler)
    assert order == [1, 2, 3, 0]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_after_an_update_the_next_token_comes_from_the_new_weights(model, lora_rank, tmp_path):
    policy = Policy.load(model(stops=[2]), tiny.compute(), lora_rank=lora_rank)
    scheduler, outputs = scheduler_for(Sampler(policy)), {}
    for seed in range(3):
        scheduler.add(Request((5, 6, 7), seed, 30))
    for _ in range(3):
        outputs |= step(scheduler)
    before = scheduler._decoder.counts[0]
    tiny.disturb(policy.weights.trainable)
    while scheduler.busy:
        outputs |= step(scheduler)
    policy.save(tmp_path)
    for output in outputs.values():
        old, new = (
            tiny.stock_logprobs(tiny.stock(folder), tiny.Transcript.of((5, 6, 7), output.ids)).cpu()
            for folder in (model(stops=[2]), tmp_path)
        )
        assert len(output.ids) > before > 1
        torch.testing.assert_close(output.logprobs, torch.cat([old[:before], new[before:]]), atol=2e-4, rtol=1e-4)
