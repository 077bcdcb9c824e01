"""A trained model's held-out reward and exact KL to its start, measured with plain transformers."""

from itertools import cycle, islice
from pathlib import Path

import torch
from inputs import read_rows
from job import Job
from peer import DEVICE, label_probability, load_tokenizer
from transformers import AutoModelForCausalLM

BATCH = 32


@torch.inference_mode()
def measure(trained: str, job: Job, openings: Path, samples: int) -> dict:
    """Means with 95% margins. Samples of one opening are alike, so the margins come from openings' means."""
    torch.manual_seed(0)
    tokenizer, reward = load_tokenizer(job.model), label_probability(job)
    policy, reference = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE) for name in (trained, job.model)
    )
    distinct = [row["prompt"] for row in read_rows(openings)][:samples]
    repeats = -(-samples // len(distinct))
    remaining = islice(cycle(distinct), repeats * len(distinct))
    rewards, divergences = [], []
    while prompts := list(islice(remaining, BATCH)):
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)
        ids = policy.generate(
            **batch,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            repetition_penalty=1.0,
            max_new_tokens=job.max_new_tokens,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.eos_token_id,
        )
        replies = ids[:, batch["input_ids"].shape[1] :]
        stops = (replies == tokenizer.eos_token_id).long()
        acted = stops.cumsum(1) - stops == 0  # up to and including the first stop
        mask = torch.cat([batch["attention_mask"], acted], 1)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        new, old = (
            model(**inputs, logits_to_keep=replies.shape[1] + 1).logits[:, :-1].log_softmax(-1)
            for model in (policy, reference)
        )
        divergences += ((new.exp() * (new - old)).sum(-1) * acted).sum(1).tolist()
        rewards += reward(prompts, tokenizer.batch_decode(replies, skip_special_tokens=True))

    result = {"samples": len(rewards)}
    for name, values in (("reward", rewards), ("kl", divergences)):
        means = torch.tensor(values).view(repeats, -1).mean(0)
        result |= {name: means.mean().item(), f"{name}_margin": 1.96 * means.std().item() / len(means) ** 0.5}
    return result
