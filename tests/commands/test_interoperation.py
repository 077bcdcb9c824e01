import peft
import pytest
import torch
import trl
from datasets import Dataset
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, pipeline

import rlhf
from rlhf.data import Prompt
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import WeightedReward
from tests import tiny

QUESTION = [{"role": "user", "content": "Item 3"}]
TRL = {"bf16": False, "report_to": [], "max_steps": 2, "save_strategy": "no", "disable_tqdm": True}


@pytest.mark.parametrize("chat", [False, True])
def test_an_exported_model_chats_and_stops_in_a_pipeline_and_its_adapter_loads_in_peft(model, chat, tmp_path):
    rows = tiny.write_rows(tmp_path / "d.jsonl", [{"messages": [*QUESTION, {"role": "assistant", "content": "ok"}]}])
    result = rlhf.sft(model=model(chat=chat), data=rows, out=tmp_path / "out", steps=60, learning_rate=0.02, held_out=0)
    (output,) = pipeline("text-generation", str(result.model))(QUESTION, max_new_tokens=20, do_sample=False)
    assert output["generated_text"][-1]["content"].strip() == "ok"
    adapted, ids = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "adapter"), torch.tensor([[9, 8, 7]])
    torch.testing.assert_close(adapted(ids).logits, tiny.stock(result.model).cpu()(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_model_card_gives_data_settings_and_results_but_no_local_folder(rl, tmp_path):
    card = ModelCard.load(rlhf.ppo(**rl, eval_every=3, out=tmp_path).model / "README.md")
    assert card.data.pipeline_tag == "text-generation"
    assert all(
        part in card.text for part in ("80 prompts kept", "kl_coef: 0.05", "validation_reward", "rewards.py:vowels")
    )
    assert str(tmp_path.parent) not in card.content


@pytest.mark.parametrize("chat", [False, True])
def test_our_reward_model_gives_the_same_scores_in_trls_grpo_trainer(model, jobs, chat, tmp_path):
    folder = str(
        rlhf.reward(**jobs["reward"] | {"model": model("qwen3", chat=chat, pad_token_id=0)}, out=tmp_path / "rm").model
    )
    prompt, replies = QUESTION if chat else "Item 3", [" good", " quite awful"]
    trainer = trl.GRPOTrainer(
        model("qwen3", chat=chat),
        reward_funcs=folder,
        args=trl.GRPOConfig(
            tmp_path / "trl", num_generations=2, per_device_train_batch_size=2, max_completion_length=4, **TRL
        ),
        train_dataset=Dataset.from_list([{"prompt": prompt}] * 2),
    )
    trainer.train()
    completions = [[{"role": "assistant", "content": reply}] if chat else reply for reply in replies]
    theirs = trainer._calculate_rewards([{}] * 2, [prompt] * 2, completions, [[], []])[:, 0].cpu()
    ours = WeightedReward.load([folder], tiny.compute())
    expected = [score.total for score in ours([Completion(Prompt(prompt), reply) for reply in replies])]
    assert ours.rewards[0].reward_model.calibration(theirs).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("lora", [False, True])
def test_trls_reward_model_works_here(model, files, rl, lora, tmp_path):
    trainer = trl.RewardTrainer(
        model("qwen3", chat=True),
        args=trl.RewardConfig(tmp_path / "trl", learning_rate=0.01, **TRL),
        train_dataset=Dataset.from_list(
            [
                {side: [*QUESTION, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
                for row in tiny.read_rows(files["pairs"])
            ]
        ),
        peft_config=peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]) if lora else None,
    )
    trainer.train()
    trainer.save_model(folder := str(tmp_path / "rm"))
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [*QUESTION, {"role": "assistant", "content": "Hi"}], return_tensors="pt"
    )
    (score,) = WeightedReward.load([folder], tiny.compute())([Completion(Prompt(QUESTION), "Hi")])
    assert score.total == pytest.approx(trainer.model.eval()(**inputs.to(trainer.model.device)).logits.item(), abs=1e-4)
    rlhf.grpo(**rl | {"reward": folder}, out=tmp_path / "rl")
    assert tiny.metrics(tmp_path / "rl")[0]["grad_norm"] > 0


def test_metrics_reach_tensorboard(rl, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rlhf.grpo(**rl, trackers="tensorboard", out=tmp_path)
    logged = EventAccumulator(str(tmp_path / "rlhf")).Reload().Scalars("reward")
    assert [each.value for each in logged] == pytest.approx([row["reward"] for row in tiny.metrics(tmp_path)])
