"""Sampling alone: `python sampling.py JOB_JSON` runs ours; adding `TUNING_JSON` runs `generate`."""

import json
import sys
import time
from collections.abc import Callable

import torch
from inputs import prompt_ids, read_rows
from job import Job
from transformers import AutoTokenizer
from tuning import Tuning

Sampler = Callable[[int], list[int]]
"""From a seed to the length of each reply."""


def ours(job: Job, prompts: list[tuple[int, ...]]) -> Sampler:
    from rlhf import generation
    from rlhf.models import Compute, Policy

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sampler = generation.Sampler(Policy.load(job.model, Compute(device, job.precision)))

    def sample(seed: int) -> list[int]:
        seeds = [seed * len(prompts) + row for row in range(len(prompts))]
        replies = sampler.sample(prompts, seeds, max_new_tokens=job.max_new_tokens, temperature=job.temperature)
        return [len(reply.ids) for reply in replies]

    return sample


def generate(job: Job, prompts: list[tuple[int, ...]], tuning: Tuning) -> Sampler:
    from peer import DEVICE, load_policy, load_tokenizer

    model, tokenizer = load_policy(job, tuning), load_tokenizer(job.model)
    batch = tokenizer.pad({"input_ids": list(map(list, prompts))}, padding_side="left", return_tensors="pt")
    batch = batch.to(DEVICE)

    @torch.inference_mode()
    def sample(seed: int) -> list[int]:
        torch.manual_seed(seed)
        rows = model.generate(
            **batch,
            do_sample=True,
            temperature=job.temperature,
            top_k=0,
            top_p=1.0,
            repetition_penalty=1.0,
            max_new_tokens=job.max_new_tokens,
            cache_implementation=tuning.cache,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.eos_token_id,
        )
        running = rows[:, batch["input_ids"].shape[1] :] != tokenizer.eos_token_id
        return (running.sum(1) + ~running.all(1)).tolist()  # the stop token counts

    return sample


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    distinct = [tuple(prompt_ids(tokenizer, row["prompt"])) for row in read_rows(job.data)]
    prompts = [prompt for prompt in distinct for _ in range(job.samples_per_prompt)]
    sample = generate(job, prompts, Tuning(**json.loads(sys.argv[2]))) if sys.argv[2:] else ours(job, prompts)
    for step in range(1, job.steps + 1):
        start = time.perf_counter()
        lengths = sample(job.seed * job.steps + step)
        seconds = time.perf_counter() - start
        job.log(step=step, step_seconds=seconds, length=sum(lengths) / len(lengths), longest=max(lengths))


if __name__ == "__main__":
    main()
