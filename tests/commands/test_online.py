import json
import statistics
from dataclasses import replace

import pytest
import torch

import rlhf
from rlhf import data
from rlhf.algorithms import PRESETS
from rlhf.config.schema import OnlineSettings
from rlhf.generation import Sampler
from rlhf.models import Policy
from rlhf.train.language import LanguageAgent
from rlhf.train.selection import Selection, Validation
from tests import tiny


def train(out, **settings):
    with rlhf.online(out=out, **settings) as job:
        return job.run()


def mean(rows, name):
    return statistics.fmean(row[name] for row in rows)


@pytest.mark.parametrize("algorithm", PRESETS)
def test_every_preset_raises_the_reward(rl, algorithm, tmp_path):
    def low_ids(completion_ids):
        return [statistics.fmean(token % 2 for token in ids) for ids in completion_ids]

    settings = {"reward": low_ids, "steps": 25, "prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 3}
    train(tmp_path, **rl | settings, algorithm=algorithm, lora_rank=0, kl_coef=0.01, held_out=0)
    rows = tiny.metrics(tmp_path)
    assert mean(rows[-5:], "reward") > mean(rows[:2], "reward") + 0.15


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "bloom"])
def test_before_the_first_update_the_kl_is_zero_and_every_ratio_one_despite_dropout(rl, model, family, tmp_path):
    rlhf.ppo(**rl | {"model": model(family, stops=list(range(30))), "temperature": 0.7}, out=tmp_path)
    first, *_, last = tiny.metrics(tmp_path)
    assert abs(first["kl"]) < 1e-5 < abs(last["kl"])
    assert first["sampler_gap"] < 1e-5 and last["sampler_gap"] < 1e-5


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("start", ["model", "adapter"])
def test_the_reference_stays_the_sft_model_after_updates_and_a_resume(rl, jobs, start, lora_rank, tmp_path):
    sft = rlhf.sft(**jobs["sft"], out=tmp_path / "sft")
    expected = [tiny.stock_logprobs(tiny.stock(sft.model), each).cpu() for each in tiny.transcripts()]
    for steps in (2, 4):
        settings = rl | {"model": sft.out / start, "steps": steps, "lora_rank": lora_rank, "out": tmp_path / "rl"}
        with rlhf.online(**settings) as job:
            job.run()
            torch.testing.assert_close(
                job.training.source.reference.logprobs(tiny.transcripts()), expected, atol=1e-4, rtol=1e-4
            )
            assert (
                torch.cat(job.training.policy.logprobs(tiny.transcripts())) - torch.cat(expected)
            ).abs().max() > 0.01
    assert abs(tiny.metrics(tmp_path / "rl")[0]["kl"]) < 1e-5


def test_the_loss_sees_exactly_the_sampled_ids_and_one_set_of_stops_drives_everything(rl, tmp_path, monkeypatch):
    sampled, trained, read = [], [], Policy.read

    def record(completion_ids):
        sampled.extend(map(tuple, completion_ids))
        return [1.0] * len(completion_ids)

    def spy(self, transcripts, *args, **options):
        trained.extend(each.ids[each.spans[0][0] :] for each in transcripts if torch.is_grad_enabled())
        return read(self, transcripts, *args, **options)

    monkeypatch.setattr(Policy, "read", spy)
    with rlhf.online(**rl | {"reward": record, "prompts_per_step": 8}, no_stop_penalty=0.25, out=tmp_path) as job:
        rewards = [each.rewards.sum().item() for each in job.training.source.collect(0).episodes]
        sampled.clear()
        trained.clear()
        metrics = job.step()
    assert sorted(trained) == sorted(sampled)
    # Random bytes are not valid text, so decoding and encoding again would have changed them.
    tokenizer = tiny.tokenizer()
    assert any(tuple(tokenizer.encode(tokenizer.decode(ids))) != ids for ids in sampled)
    stopped = [ids[-1] < 30 for ids in sampled]
    assert 0 < metrics["stopped"] == statistics.fmean(stopped) < 1
    assert rewards == [1.0 if each else 0.75 for each in stopped]
    assert metrics["length"] == statistics.fmean(map(len, sampled))


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_has_the_same_ids_in_sft_rollouts_and_evaluation(model, rl, chat, tmp_path, monkeypatch):
    prompts, read = set(), Policy.read
    monkeypatch.setattr(Sampler, "_excess", lambda self: 0.0)  # the check of decoding has prompts of its own
    sample = Sampler.sample
    monkeypatch.setattr(
        Sampler, "sample", lambda self, rows, *a, **k: prompts.update(rows) or sample(self, rows, *a, **k)
    )
    monkeypatch.setattr(
        Policy,
        "read",
        lambda self, rows, *a, **k: prompts.update(t.ids[: t.spans[0][0]] for t in rows) or read(self, rows, *a, **k),
    )
    rows = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Is it so? ", "completion": "Yes."}])
    sft = rlhf.sft(model=model(chat=chat), data=rows, out=tmp_path / "sft", held_out=0).model
    trained = rlhf.grpo(**rl | {"model": sft, "data": rows}, held_out=0, out=tmp_path / "rl").model
    rlhf.evaluate(model=trained, reference=sft, reward=rl["reward"], data=rows, out=tmp_path / "eval", max_new_tokens=3)
    text = "<start>user\nIs it so? <end>\n<start>assistant\n" if chat else "Is it so? "
    assert prompts == {tuple(tiny.tokenizer().encode(text))}


def test_the_same_seed_repeats_and_another_differs(rl, tmp_path):
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        rlhf.ppo(**rl, seed=seed, out=tmp_path / name)
    tiny.assert_identical(tmp_path / "first", tmp_path / "again")
    assert tiny.read_rows(tmp_path / "first" / "samples.jsonl") != tiny.read_rows(tmp_path / "other" / "samples.jsonl")


def test_a_separate_critic_starts_as_the_reward_model(rl, model, tmp_path):
    folder = model(labels=["score"])
    with rlhf.online(**rl | {"reward": folder}, algorithm="ppo", critic="separate", out=tmp_path) as job:
        episode, reward_model = (
            job.training.source.collect(0).episodes[0],
            job.training.source.task.reward.rewards[0].reward_model,
        )
        ((start, end),) = episode.trace.spans
        expected = reward_model.logits([episode.trace.ids[:at] for at in range(start, end)])[:, 0]
    torch.testing.assert_close(episode.values, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_the_critic_learns_to_predict_the_reward(rl, critic, tmp_path):
    def marks(prompts):
        return [float("!!!" in prompt) for prompt in prompts]

    settings = {"reward": marks, "steps": 40, "prompts_per_step": 16, "samples_per_prompt": 1, "max_new_tokens": 1}
    rlhf.ppo(**rl | settings | {"learning_rate": 0.003}, critic=critic, out=tmp_path, schedule="constant")
    assert mean(tiny.metrics(tmp_path)[-5:], "explained_variance") > 0.3


def test_held_out_prompts_are_never_trained_on_and_half_stay_unseen(rl, tmp_path):
    asked = []

    def record(prompts):
        asked.append(set(prompts))
        return list(range(len(prompts)))

    rlhf.grpo(**rl | {"reward": record, "prompts_per_step": 40}, held_out=0.4, eval_every=3, out=tmp_path)
    *steps, check, start = asked
    assert check == start
    assert not any(data.is_held_out(prompt, 0.4) for step in steps for prompt in step)
    assert check and all(data.is_held_out(prompt, 0.4) and not data.is_held_out(prompt, 0.2) for prompt in check)


def on_a_line(score, kl=lambda weight: 0.0, budget=None):
    """A selection among the values of one weight, which starts at 0. Prompts differ far more than checks do."""
    weight = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def measure(step, shrink):
        noise = [0.05, -0.05, 0.02, -0.02][step % 4 :] + [0.05, -0.05, 0.02, -0.02][: step % 4]
        scores = [10 * prompt + each + score(weight.item()) for prompt, each in enumerate(noise)]
        return Validation(step, shrink, scores, kl=kl(weight.item()))

    return weight, Selection({"weight": weight}, weight.mul_, measure, budget)


@pytest.mark.parametrize(
    ("scores", "step"), [([0, 1, 2, 3], 3), ([0, 2, 1.99, 1], 2), ([0, -0.01, -1], 1), ([0, -1, -2, -1], 0)]
)
def test_the_choice_is_the_latest_check_that_is_not_clearly_below_the_best_be_it_the_start(scores, step):
    weight, selection = on_a_line(lambda weight: scores[int(weight)])
    for at in range(1, len(scores)):
        weight.fill_(at)
        selection.validate(at)
        assert weight == at
    selection.adopt()
    assert selection.choice.chosen.step == weight.item() == step


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_that_only_got_worse_exports_the_start_and_says_so_everywhere(rl, lora_rank, tmp_path, capsys):
    def perverse(prompts, completion_ids):
        signs = [-1 if data.is_held_out(prompt, 0.4) else 1 for prompt in prompts]
        return [sign * (ids[0] % 2) for sign, ids in zip(signs, completion_ids, strict=True)]

    settings = {"reward": perverse, "steps": 24, "samples_per_prompt": 32, "max_new_tokens": 1, "held_out": 0.4}
    result = rlhf.grpo(**rl | settings, kl_coef=0, lora_rank=lora_rank, out=tmp_path)
    why = result.summary["exported_because"]
    assert result.summary["exported_step"] == 0 and "the starting model" in why
    assert why in capsys.readouterr().out.splitlines()[-1] and why in (result.model / "README.md").read_text()
    assert json.loads((tmp_path / "run.json").read_text())["finished"]["summary"] == result.summary
    start = tiny.stock(rl["model"]).cpu().state_dict()
    torch.testing.assert_close(tiny.weights(tmp_path), start, atol=1e-6, rtol=0)


def test_the_judge_only_measures(rl, tmp_path):
    opinions = iter([0.0, 0.0, 1.0, 0.0])  # of step 1, the start, and steps 2 and 3

    def judge(prompts):
        return [next(opinions)] * len(prompts)

    for name, judging in {"judged": {"judge": judge}, "plain": {}}.items():
        result = rlhf.grpo(**rl, **judging, held_out=0.4, eval_every=1, out=tmp_path / name)
    assert result.summary["exported_step"] != 2
    assert [row["eval_judge"] for row in tiny.metrics(tmp_path / "judged")] == [0, 1, 0]
    torch.testing.assert_close(tiny.weights(tmp_path / "judged"), tiny.weights(tmp_path / "plain"), atol=0, rtol=0)


@pytest.mark.parametrize("algorithm", PRESETS)
def test_rounding_between_sampler_and_trainer_is_never_clipped(rl, algorithm, tmp_path, monkeypatch):
    def rounding_otherwise(self, *arguments, **options):  # as a wide model's sampler does, and a tiny one's may not
        replies = sample(self, *arguments, **options)
        return [replace(each, logprobs=each.logprobs + 0.01 * torch.randn_like(each.logprobs)) for each in replies]

    sample = Sampler.sample
    monkeypatch.setattr(Sampler, "sample", rounding_otherwise)
    settings = {"learning_rate": 1e-30, "precision": "bf16", "steps": 2, "held_out": 0, "micro_batch_tokens": 40}
    train(tmp_path, **rl | settings, algorithm=algorithm, update_epochs=2, minibatches=2, clip_low=1e-6, clip_high=1e-6)
    for row in tiny.metrics(tmp_path):
        assert row["clip_fraction"] == 0 and row["sampler_gap"] > 1e-4


def test_log_probabilities_are_taken_again_in_the_very_micro_batches_that_train(rl, tmp_path, monkeypatch):
    passes, evaluate = {True: [], False: []}, LanguageAgent.evaluate

    def spy(self, traces, **options):
        passes[torch.is_grad_enabled()].append(traces)
        return evaluate(self, traces, **options)

    monkeypatch.setattr(LanguageAgent, "evaluate", spy)
    monkeypatch.setattr("rlhf.models.memory._CPU_MICRO_BATCH", 40)
    train(tmp_path, **rl | {"steps": 1, "prompts_per_step": 8}, algorithm="gspo")
    assert passes[False] and passes[False] == passes[True][-len(passes[False]) :]


def test_stepping_by_hand_equals_a_plain_run_and_callbacks_see_each_step(rl, tmp_path):
    seen = []
    rlhf.grpo(**rl, callbacks=[seen.append], out=tmp_path / "plain")
    with rlhf.online(**rl, out=tmp_path / "hand") as job:
        assert job.step()["reward"] == seen[0]["reward"]
        job.run()
    assert [row["step"] for row in seen] == [1, 2, 3]
    tiny.assert_identical(tmp_path / "plain", tmp_path / "hand")


CHANGES = {
    **{"seed": 1, "precision": "bf16", "format": "chat", "learning_rate": 0.02, "schedule": "constant", "lora_rank": 2},
    **{"max_grad_norm": 1e-9, "held_out": 0.5, "max_new_tokens": 5, "temperature": 0.5, "max_length": 18, "steps": 2},
    **{"reward_weight": 0.1, "prompts_per_step": 2, "samples_per_prompt": 2, "kl_coef": 2.0, "kl_budget": 0.1},
    **{
        "no_stop_penalty": 1.0,
        "eval_every": 2,
        "critic": "separate",
        "estimator": "returns",
        "advantage_scale": "none",
    },
    **{"reduction": "sequence", "kl_placement": "k3_loss", "update_epochs": 3, "minibatches": 3, "clip_low": 0.01},
    **{"clip_high": 0.01, "target_kl": 1e-9, "discount": 0.5, "gae_lambda": 0.5, "value_clip": 1e-4},
    **{"lora_alpha": 4, "lora_targets": "q_proj", "warmup": 2, "weight_decay": 1.0, "mask_cut_off": True, "stop": "e"},
    **{"entropy_coef": 0.1, "dynamic_sampling": True, "overlong_penalty": 1.0},
}
# These have tests of their own, and most of them must not change the result.
ELSEWHERE = {
    *("model", "data", "split", "columns", "out", "reward", "reward_label", "judge", "judge_label", "algorithm"),
    *("ratio", "sft_data", "sft_coef", "micro_batch_tokens", "activation_checkpointing", "trust_remote_code"),
    *("kv_cache_tokens", "speedups", "chat_template", "chat_template_kwargs"),
    *("save_every", "save_minutes", "keep_checkpoints", "trackers", "reward_timeout", "sharding"),
    *("from_checkpoint", "continue_adapter", "reference", "eval_data", "eval_split"),
    *("tools", "environment_factory", "max_turns", "max_episode_tokens", "tool_timeout", "concurrent_calls"),
}


def test_every_setting_changes_something(rl, files, tmp_path):
    assert set(CHANGES) | ELSEWHERE == set(OnlineSettings.model_fields)
    variants = [{}, *({name: value} for name, value in CHANGES.items())]
    variants += [{"sft_data": files["demonstrations"], "sft_coef": coef} for coef in (0.1, 1.0)]
    variants += [
        {"estimator": "group", "reduction": "sequence", "ratio": each} for each in ("token", "sequence", "geometric")
    ]
    outcomes = {}
    for number, change in enumerate(variants):
        rlhf.ppo(**rl | change, out=tmp_path / str(number))
        outcome = tiny.effects(tmp_path / str(number))
        assert outcomes.setdefault(outcome, change) == change


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_weights_that_overshoot_the_budget_are_exported_within_it(rl, lora_rank, tmp_path):
    settings = rl | {"lora_rank": lora_rank, "learning_rate": 0.04 if lora_rank else 0.004, "held_out": 0.4}
    result = rlhf.grpo(**settings, kl_budget=0.1, eval_every=1, out=tmp_path / "rl")
    assert tiny.metrics(result.out)[-1]["eval_kl"] > 0.12 and result.summary["change_scaled_by"] < 1
    assert "change_scaled_by" in (result.model / "README.md").read_text()
    shared = {name: rl[name] for name in ("reward", "data", "max_new_tokens")}
    report = rlhf.evaluate(**shared, model=result.model, reference=rl["model"], out=tmp_path / "eval")
    assert report.summary["kl"]["value"] == pytest.approx(0.1, rel=0.2)
    rlhf.grpo(**settings, kl_budget=0.1, eval_every=3, out=tmp_path / "rare")  # a check leaves training as it was
    assert [row["grad_norm"] for row in tiny.metrics(tmp_path / "rare")] == [
        r["grad_norm"] for r in tiny.metrics(result.out)
    ]


@pytest.mark.parametrize("power", [0.7, 1, 2, 3])
def test_shrinking_lands_just_within_the_budget_however_the_kl_grows(power):
    weight, selection = on_a_line(lambda weight: weight, lambda weight: 10 * weight**power, budget=3.0)
    weight.fill_(1)
    selection.validate(1)
    assert 2.79 < selection.choice.chosen.kl <= 3 and weight == 1
    selection.adopt()
    assert weight.item() == pytest.approx(selection.choice.chosen.shrink)


def test_weights_that_fall_short_of_the_budget_are_exported_as_they_are():
    weight, selection = on_a_line(lambda weight: weight, lambda weight: 2 * weight**2, budget=3.0)
    weight.fill_(1)
    selection.validate(1)
    selection.adopt()
    assert weight == 1


@pytest.mark.parametrize("budget", [1, 4])
def test_training_itself_ends_near_the_budget(rl, model, budget, tmp_path):
    def odd_ids(completion_ids):
        return [statistics.fmean(token % 2 for token in ids) for ids in completion_ids]

    settings = {"model": model(), "reward": odd_ids, "steps": 50, "prompts_per_step": 8, "learning_rate": 0.005}
    result = rlhf.grpo(**rl | settings, kl_budget=budget, held_out=0.4, eval_every=50, out=tmp_path)
    assert tiny.metrics(tmp_path)[-1]["eval_kl"] == pytest.approx(budget, rel=0.2)
    assert 0.8 * budget <= result.summary["validation_kl"] <= budget


@pytest.mark.parametrize("algorithm", ["rloo", "reinforce++"])
def test_under_a_budget_the_rewards_units_do_not_matter(rl, algorithm, tmp_path):
    for weight in (1, 64):
        train(tmp_path / str(weight), **rl, algorithm=algorithm, kl_budget=0.5, reward_weight=weight)
    small, large = ([row["kl_coef"] for row in tiny.metrics(tmp_path / name)] for name in ("1", "64"))
    assert large == pytest.approx([64 * coef for coef in small], rel=0.02) and small[0] > 0
