"""On the same weights and batch, our losses and gradients are those of the installed TRL's trainers."""

from dataclasses import replace

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf import data
from rlhf.algorithms import PRESETS
from rlhf.core.losses import loss_weights
from rlhf.distributed.cluster import Cluster
from rlhf.models import Policy, Reference, RewardModel
from rlhf.train import offline
from rlhf.train.credit import assign_credit
from rlhf.train.experience import Batch, Experience
from rlhf.train.language import LanguageAgent
from rlhf.train.objective import online_term
from tests import tiny

ANSWERS = [" yes", " no, not at all", " maybe so"]
PAIRS = [
    {"prompt": prompt, "chosen": ANSWERS[chosen], "rejected": ANSWERS[rejected]}
    for prompt, chosen, rejected in [("Is it?", 0, 1), ("Is it?", 0, 2), ("Is it?", 2, 1), ("And this one?", 1, 0)]
]
BETA, HORIZON, TEMPERATURE = 0.3, 10, 0.8


def arguments(folder, **options):
    kind = "activation" if hasattr(trl.RewardConfig, "activation_checkpointing") else "gradient"  # in older releases
    return {"output_dir": folder, "bf16": False, "report_to": [], f"{kind}_checkpointing": False} | options


def assert_same(our_loss, our_model, their_loss, their_model):
    torch.testing.assert_close(our_loss, their_loss, atol=1e-5, rtol=1e-4)
    ours, theirs = (
        torch.autograd.grad(*each)
        for each in [(our_loss, [*our_model.parameters()]), (their_loss, [*their_model.parameters()])]
    )
    assert max(each.abs().max() for each in theirs) > 1e-3
    torch.testing.assert_close([each.to_dense() for each in ours], theirs, atol=2e-5, rtol=1e-3)


def preference_loss(model, scores, rows, purpose, folder):
    comparisons = data.load(tiny.write_rows(folder / "pairs.jsonl", rows)).comparisons()
    items = model.renderer.encode_comparisons(comparisons, 200, purpose=purpose).items
    return sum(term.loss for term in offline.PairwiseLoss(scores, model.backbone, Cluster()).terms(items))


def trl_loss(trainer):
    return trainer.compute_loss(
        trainer.model, trainer._prepare_inputs(trainer.data_collator(list(trainer.train_dataset)))
    )


def moved(folder, policy):
    """TRL's copy of a policy that has left its reference."""
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    theirs.load_state_dict(policy.model.state_dict())
    return theirs


@pytest.mark.parametrize("margins", [False, True])
def test_the_reward_loss(model, margins, tmp_path):
    folder = model("qwen3", labels=["score"], chat=True)
    rows = [
        {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
        | ({"margin": 0.5 * at} if margins else {})
        for at, row in enumerate(PAIRS)
    ]
    reward_model = RewardModel.load(folder, tiny.compute(), lora_rank=0)
    trainer = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(folder),
        args=trl.RewardConfig(**arguments(tmp_path)),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    ours = preference_loss(reward_model, offline.model_scores(reward_model), rows, "reward", tmp_path)
    assert_same(ours, reward_model.model, trl_loss(trainer), trainer.model)


def test_the_dpo_loss(model, tmp_path):
    folder = model("gpt2")
    policy = Policy.load(folder, tiny.compute(), lora_rank=0)
    tiny.disturb(policy.weights.trainable)
    trainer = trl.DPOTrainer(
        moved(folder, policy),
        ref_model=AutoModelForCausalLM.from_pretrained(folder),
        args=trl.DPOConfig(**arguments(tmp_path, beta=BETA)),
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    scores = offline.implicit_rewards(policy, Reference(Policy.load(folder, tiny.compute()), adapter_off=False), BETA)
    assert_same(
        preference_loss(policy, scores, PAIRS, "policy", tmp_path), policy.model, trl_loss(trainer), trainer.model
    )


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


PAPER = {"kl_placement": "k3_loss"}
ONLINE = {
    "grpo": (replace(PRESETS["grpo"], reduction="sequence", **PAPER), BETA, {"loss_type": "grpo"}),
    "grpo-default": (PRESETS["grpo"], 0.0, {"loss_type": "dapo"}),
    "dr_grpo": (replace(PRESETS["dr_grpo"], **PAPER), BETA, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (PRESETS["dapo"], 0.0, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        replace(PRESETS["gspo"], **PAPER),
        BETA,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "batch-scaled": (replace(PRESETS["grpo"], advantage_scale="batch"), 0.0, {"scale_rewards": "batch"}),
    "rloo": (PRESETS["rloo"], BETA, {}),
}


@pytest.mark.parametrize("name", ONLINE)
def test_online_advantages_losses_and_gradients(model, name, tmp_path):
    """TRL samples and scores a batch. Both sides then take its loss after the weights have moved, so clipping acts."""
    (algorithm, beta, options), folder = ONLINE[name], model("qwen3", stops=list(range(25)))
    kind, config = (trl.RLOOTrainer, trl.RLOOConfig) if name == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    if name != "rloo":
        options = options | {"use_bias_correction_kl": False}
    sampling = {"num_generations": 4, "max_completion_length": HORIZON, "temperature": TEMPERATURE}
    batching = {"per_device_train_batch_size": 8, "num_iterations": 2, "beta": beta, "disable_dropout": True}
    policy = Policy.load(folder, tiny.compute(), lora_rank=0)
    tiny.disturb(policy.weights.trainable, 0.02)
    rows = [{"prompt": prompt} for prompt in ("Is it?", "And this one?") for _ in range(4)]
    trainer = kind(
        moved(folder, policy),
        reward_funcs=reward,
        args=config(**arguments(tmp_path, **sampling, **batching, **options)),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(rows)

    traces = []
    for row in range(len(rows)):
        prompt, reply = (
            tuple(inputs[f"{part}_ids"][row][inputs[f"{part}_mask"][row].bool()].tolist())
            for part in ("prompt", "completion")
        )
        traces.append(data.Transcript(prompt + reply, ((len(prompt), len(prompt) + len(reply)),)))
    olds = policy.logprobs(traces, TEMPERATURE)
    references = Policy.load(folder, tiny.compute()).logprobs(traces, TEMPERATURE)
    assert len(set(map(len, olds))) > 1
    episodes = []
    for row, (trace, old, reference) in enumerate(zip(traces, olds, references, strict=True)):
        rewards = torch.zeros_like(old)
        rewards[-1] = reward([trace.ids[trace.spans[0][0] :]])[0]
        episodes.append(Experience(trace, row // 4, old, reference, torch.zeros_like(old), rewards))
    batch = Batch.of(episodes)
    credit = assign_credit(batch, algorithm, beta)
    torch.testing.assert_close(credit.advantages[:, 0], inputs["advantages"].cpu(), atol=1e-4, rtol=1e-4)

    tiny.disturb(policy.weights.trainable, 0.02)
    trainer.model.load_state_dict(policy.model.state_dict())
    decisions = LanguageAgent(policy, None, TEMPERATURE, Cluster()).evaluate(traces, entropies=False)
    weights = loss_weights(batch.mask, algorithm.reduction, HORIZON).to(tiny.DEVICE)
    whole = [each.take(range(len(rows)), HORIZON, tiny.DEVICE) for each in (batch, credit)]
    term = online_term(decisions, *whole, weights, algorithm, beta, on_policy=False)
    assert 0 < term.sums["clip_fraction"] < batch.mask.sum()
    assert_same(term.loss, policy.model, trainer.compute_loss(trainer.model, inputs), trainer.model)
