"""A sequence that pauses goes on from its cache, with the results that reading its whole history would give."""

from functools import cache, partial

import pytest
import torch

from rlhf.generation import Sampler
from rlhf.generation.decoder import Decoder, Kernels
from rlhf.generation.requests import Request
from rlhf.kernels import private
from rlhf.kernels.tree_attention import FlashAttention
from rlhf.models import Policy
from tests import tiny, without_a_gpu

STOPS = list(range(24))
PROMPTS = [(30, 31, 32, 33)] * 5 + [(30, 31, 40), (50,)]


class Conversations:
    """Sequence i takes `turns + i % 2` turns, and observes `observed + i` tokens after each."""

    def __init__(self, sampler, turns=3, observed=1, new_tokens=12, prompts=PROMPTS):
        self.turns, self.observed, self.events = turns, observed, []
        self.requests = [Request(prompt, seed, new_tokens) for seed, prompt in enumerate(prompts)]
        self.transcripts, self.logprobs = [tiny.Transcript(ids, ()) for ids in prompts], [[] for _ in prompts]
        most_added = (turns + 1) * (new_tokens + observed + len(prompts))
        sampler.take_turns(self.requests, self.respond, most_added=most_added)

    def respond(self, index, output):
        turn = tiny.Transcript.of(self.requests[index].prompt, output.ids)
        self.transcripts[index] = tiny.Transcript(turn.ids, self.transcripts[index].spans + turn.spans)
        self.logprobs[index].append(output.logprobs)
        self.events.append(("asked", index))
        return partial(self.next_turn, index)

    def next_turn(self, index):
        self.events.append(("waited", index))
        so_far, limit = self.transcripts[index], self.requests[index].max_new_tokens
        if len(so_far.spans) < self.turns + index % 2:
            observation = tuple(60 + at % 100 for at in range(self.observed + index))
            self.requests[index] = Request(so_far.ids + observation, (index, len(so_far.spans)), limit)
            return self.requests[index]

    def assert_sampled_from(self, folder):
        expected = [tiny.stock_logprobs(tiny.stock(folder), each).cpu() for each in self.transcripts]
        torch.testing.assert_close([torch.cat(each) for each in self.logprobs], expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def samplers(model):
    @cache
    def get(family="llama", **options):
        return Sampler(Policy.load(model(family, stops=STOPS), tiny.compute(tokens=16, **options)))

    return get


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "lfm2", "bloom"])
def test_each_turn_is_sampled_after_its_whole_history_however_small_the_cache(model, samplers, family):
    roomy, cramped = Conversations(samplers(family)), Conversations(samplers(family, kv_cache_tokens=100))
    assert samplers(family).paged == (family in tiny.FAST)
    assert roomy.transcripts == cramped.transcripts
    assert [len(each.spans) for each in roomy.transcripts] == [3, 4, 3, 4, 3, 4, 3]
    for each in (roomy, cramped):
        each.assert_sampled_from(model(family, stops=STOPS))


def test_a_turn_goes_on_from_its_cache_with_a_gpus_kernels_too(model, monkeypatch):
    pytest.importorskip("triton")
    from rlhf.kernels.triton_attention import paged_attention

    sampler = Sampler(Policy.load(model("mistral", stops=STOPS), tiny.compute()))
    if tiny.DEVICE.type == "cpu":
        monkeypatch.setattr(private, "flash_attention", without_a_gpu.flash_attention)
        sampler.policy.backbone.tree_attention, sampler.kernels = FlashAttention, Kernels(paged_attention)
    Conversations(sampler, 2, new_tokens=5, prompts=PROMPTS[4:]).assert_sampled_from(model("mistral", stops=STOPS))


def test_an_observation_may_be_longer_than_a_block_of_attention(model):
    folder = model(stops=STOPS, max_position_embeddings=4096)
    sampler = Sampler(Policy.load(folder, tiny.compute()))
    Conversations(sampler, turns=2, observed=1100, prompts=PROMPTS[:1]).assert_sampled_from(folder)


@pytest.mark.parametrize("turns", [4, 40])
def test_no_token_is_read_twice(model, turns):
    sampler, widths = Sampler(Policy.load(model(stops=STOPS, max_position_embeddings=1024), tiny.compute())), []
    sampler.kernels = Kernels()  # a step of static shape pads its batch
    sampler.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].numel()))
    done = Conversations(sampler, turns, new_tokens=4, prompts=PROMPTS[:3])
    assert sum(widths) == 4 + sum(len(each.ids) - 4 - 1 for each in done.transcripts)


def test_sequences_decode_while_others_wait_and_a_long_turn_holds_up_nobody(model):
    sampler, events = Sampler(Policy.load(model(stops=[2]), tiny.compute())), []
    sampler.kernels = Kernels()
    sampler.policy.model.get_input_embeddings().register_forward_hook(lambda *_: events.append("step"))

    def respond(index, output):
        events.append(f"finished {index}")
        if events.count("finished 1") == 1 and index:
            return lambda: events.append("waited") or Request((5, 6, *output.ids, 7), 0, 2)

    sampler.take_turns([Request((5, 6), 0, 40), Request((5, 6), 1, 2)], respond, most_added=40)
    assert [each for each in events if each != "step"] == ["finished 1", "waited", "finished 1", "finished 0"]
    assert events.index("waited") - events.index("finished 1") > 4


def test_running_out_of_memory_repeats_no_turn(model, monkeypatch):
    sampler, extend, calls = Sampler(Policy.load(model(stops=STOPS), tiny.compute())), Decoder._extend, []
    expected = Conversations(sampler)

    def failing_once(self, *arguments):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return extend(self, *arguments)

    monkeypatch.setattr(Decoder, "_extend", failing_once)
    again = Conversations(sampler)
    assert len(calls) > 2 and again.transcripts == expected.transcripts
    assert sorted(again.events) == sorted(expected.events)
