import json
import re
import shutil
from collections import Counter

import pytest
import scipy.stats
import torch
from transformers import BloomForCausalLM

from rlhf.generation import Sampler
from rlhf.generation.decoder import Kernels
from rlhf.models import Policy
from tests import tiny

STOPS = list(range(12))
PROMPTS = [each.ids[: each.spans[0][0]] for each in tiny.transcripts()] + [(5, 6, 7)] * 11


def sample(policy, prompts=PROMPTS, seeds=None, **options):
    return Sampler(policy).sample(prompts, seeds or range(len(prompts)), **{"max_new_tokens": 40} | options)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("family", tiny.FAST | tiny.STOCK | tiny.LOOPED)
def test_sampled_logprobs_equal_the_trainers_and_the_stock_models(model, family, temperature):
    folder = model(family, stops=STOPS)
    policy, oracle = Policy.load(folder, tiny.compute(tokens=64, kv_cache_tokens=500)), tiny.stock(folder)
    replies = sample(policy, temperature=temperature)
    assert (family in tiny.FAST) == (not policy.backbone.switched_off)
    assert len({len(reply.ids) for reply in replies}) > 3  # rows leave the batch at different times
    transcripts = [tiny.Transcript.of(prompt, reply.ids) for prompt, reply in zip(PROMPTS, replies, strict=True)]
    sampled = [reply.logprobs for reply in replies]
    torch.testing.assert_close(sampled, policy.logprobs(transcripts, temperature), atol=2e-4, rtol=1e-4)
    expected = [tiny.stock_logprobs(oracle, each, temperature).cpu() for each in transcripts]
    torch.testing.assert_close(sampled, expected, atol=2e-4, rtol=1e-4)


def test_the_sampler_follows_updates_to_lora_with_packed_weights(model):
    policy = Policy.load(
        model(hidden_size=256, intermediate_size=512, initializer_range=0.05), tiny.compute(), lora_rank=4
    )
    before = sample(policy, max_new_tokens=5)
    tiny.disturb(policy.weights.trainable)
    replies = sample(policy, max_new_tokens=5)
    assert [reply.ids for reply in replies] != [reply.ids for reply in before]
    expected = policy.logprobs(
        [tiny.Transcript.of(prompt, reply.ids) for prompt, reply in zip(PROMPTS, replies, strict=True)]
    )
    torch.testing.assert_close([reply.logprobs for reply in replies], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_samples_follow_the_models_distribution(model, temperature):
    draws = 20_000
    replies = sample(Policy.load(model(), tiny.compute()), [(5, 6)] * draws, max_new_tokens=1, temperature=temperature)
    counts = Counter(reply.ids[0] for reply in replies)
    logits = tiny.stock(model())(torch.tensor([[5, 6]], device=tiny.DEVICE)).logits[0, -1].detach().cpu()
    expected = draws * (logits.double() / temperature).softmax(0)
    assert scipy.stats.chisquare([counts[token] for token in range(tiny.VOCABULARY)], expected).pvalue > 1e-3


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_generation_configs_sampling_defaults_change_no_rollout(model, family, tmp_path):
    shutil.copytree(model(family, stops=STOPS), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "generation_config.json"
    edits = {"do_sample": True, "top_k": 2, "top_p": 0.3, "temperature": 0.1, "repetition_penalty": 3.0}
    path.write_text(json.dumps(json.loads(path.read_text()) | edits | {"min_new_tokens": 30, "num_beams": 2}))
    plain, edited = (sample(Policy.load(each, tiny.compute())) for each in (model(family, stops=STOPS), str(tmp_path)))
    assert [reply.ids for reply in plain] == [reply.ids for reply in edited]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_every_declared_stop_token_ends_a_reply_and_is_kept(model, family, tmp_path):
    shutil.copytree(model(family, stops=[0, 20, 21]), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [22, 23, 24]}))
    policy, stops = Policy.load(str(tmp_path), tiny.compute()), {0, 20, 21, 22, 23, 24}
    replies = sample(policy, [(5, 6)] * 200)
    assert {reply.ids[-1] for reply in replies if reply.stopped} == stops
    assert all(stops.isdisjoint(reply.ids[:-1]) and len(reply.logprobs) == len(reply.ids) for reply in replies)
    assert {len(reply.ids) for reply in replies if not reply.stopped} == {40}


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(model):
    folder = model("gpt2", stops=STOPS)
    policy = Policy.load(folder, tiny.compute())
    together = [reply.ids for reply in sample(policy)]
    assert together == [sample(policy, [prompt], [seed])[0].ids for seed, prompt in enumerate(PROMPTS)]
    assert together == [reply.ids for reply in sample(Policy.load(folder, tiny.compute(tokens=8, kv_cache_tokens=150)))]
    assert len(set(together[-11:])) == 11


def test_a_prompt_runs_once_and_finished_rows_leave(model):
    sampler, widths = Sampler(Policy.load(model(stops=STOPS), tiny.compute())), []
    sampler.kernels = Kernels()  # a step of static shape pads its batch
    embeddings = sampler.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].numel()))
    replies = sampler.sample([(5, 6, 7, 8)] * 12, range(12), max_new_tokens=40)
    assert sum(widths) == 4 + sum(len(reply.ids) - 1 for reply in replies)


@pytest.mark.parametrize("family", tiny.STOCK | tiny.LOOPED)
def test_the_stock_path_decodes_all_prompt_lengths_in_one_batch(model, family):
    sampler, calls = Sampler(Policy.load(model(family), tiny.compute())), []
    assert not sampler.paged
    sampler.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: calls.append(len(ids[0])))
    sampler.sample([(5,) * length for length in range(1, 9)], range(8), max_new_tokens=3)
    assert calls == [8] * 3


def test_a_model_that_reads_its_padding_decodes_one_length_at_a_time(model, monkeypatch):
    generate, said = BloomForCausalLM.generate, []
    monkeypatch.setattr(
        BloomForCausalLM,
        "generate",
        lambda self, ids, attention_mask, **rest: generate(self, ids, attention_mask=torch.ones_like(ids), **rest),
    )
    policy = Policy.load(model("bloom"), tiny.compute(say=said.append))
    replies = sample(policy, max_new_tokens=4)
    assert said[-1].startswith("Left padding is off")
    expected = policy.logprobs([tiny.Transcript.of(ids, each.ids) for ids, each in zip(PROMPTS, replies, strict=True)])
    torch.testing.assert_close([reply.logprobs for reply in replies], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_states_are_kept_only_for_a_critic_that_reads_them(model, family):
    policy = Policy.load(model(family), tiny.compute())
    assert sample(policy)[0].states.numel() == 0
    (reply,) = Sampler(policy, keeps_states=True).sample([(5, 6)], [0], max_new_tokens=4)
    expected = policy.read([tiny.Transcript.of((5, 6), reply.ids)])[2]
    torch.testing.assert_close(reply.states, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora_rank", [None, 0, 4])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "lfm2"])
def test_in_bf16_every_speedup_stays_on_and_the_sampler_agrees_with_the_trainer(model, family, lora_rank, tmp_path):
    folder = tiny.in_bf16(model(family, **tiny.WIDE), tmp_path)
    policy = Policy.load(folder, tiny.compute(precision="bf16"), lora_rank=lora_rank)
    sampler = Sampler(policy)
    assert set(policy.backbone.switched_off) <= {"gemma2": {"Flash attention"}, "lfm2": {"Prefix sharing"}}.get(
        family, set()
    )
    for _ in range(2):
        replies = sampler.sample(PROMPTS, range(len(PROMPTS)), max_new_tokens=20)
        ours = policy.logprobs([tiny.Transcript.of(ids, each.ids) for ids, each in zip(PROMPTS, replies, strict=True)])
        assert (torch.cat(ours) - torch.cat([reply.logprobs for reply in replies])).abs().mean() < 0.02
        tiny.disturb(policy.weights.trainable, 0.02)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_greedy_decoding_takes_the_likeliest_token_and_gives_logprobs_at_temperature_1(model, family):
    oracle = tiny.stock(model(family))
    replies = sample(Policy.load(model(family), tiny.compute()), max_new_tokens=8, greedy=True, temperature=0.5)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = oracle(torch.tensor([prompt + reply.ids], device=tiny.DEVICE)).logits[0, len(prompt) - 1 : -1]
        best = logits.detach().cpu().log_softmax(-1).max(-1)
        assert reply.ids == tuple(best.indices.tolist())
        torch.testing.assert_close(reply.logprobs, best.values, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(model, family):
    sampler, steps = Sampler(Policy.load(model(family), tiny.compute())), []
    decode, work = sampler.policy.renderer.decode, ([(5, 6)] * 30, range(30))
    whole = sampler.sample(*work, max_new_tokens=60)
    texts = [decode(each.ids[:20]) for each in whole]
    # One string for each completion. Some span two tokens, and some are one character of two tokens.
    stop = [re.search(r"[ -~]{2}|[\x80-\u07ff]|[ -~](?=[^ -~]*$)", text)[0] for text in texts]
    assert any(len(each) == 2 for each in stop) and not all(map(str.isascii, stop))
    sampler.policy.model.get_input_embeddings().register_forward_hook(lambda *_: steps.append(1))
    for free, cut in zip(whole, sampler.sample(*work, max_new_tokens=60, stop=stop), strict=True):
        end = next(end for end in range(21) if any(each in decode(free.ids[:end]) for each in stop))
        assert (cut.ids, cut.stopped, len(cut.logprobs)) == (free.ids[:end], True, end)
    assert len(steps) <= 20 + 8
