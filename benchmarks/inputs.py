"""The files that both sides read: the same rows in the same format, and the same models."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from job import Job

Content = str | list[dict]
REPLIES = ("chosen", "rejected", "completion")


@dataclass(frozen=True)
class Counts:
    """Tokens in a data file when each distinct prompt, and each distinct reply to it, is counted once."""

    prompt: int
    reply: int


def read_rows(path: str | Path) -> list[dict]:
    with Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def write_rows(path: str | Path, rows: Iterable[dict]) -> None:
    with Path(path).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def render(tokenizer, content: Content, role: str) -> Content:
    """`content` as turns for a chat model and as text for another, since TRL converts neither way."""
    if tokenizer.chat_template:
        return [{"role": role, "content": content}] if isinstance(content, str) else content
    text = content if isinstance(content, str) else "\n\n".join(turn["content"] for turn in content)
    return text if role == "user" else f" {text}"


def pair_row(tokenizer, prompt: Content, chosen: Content, rejected: Content) -> dict:
    row = {
        "chosen": render(tokenizer, chosen, "assistant"),
        "rejected": render(tokenizer, rejected, "assistant"),
    }
    return {"prompt": render(tokenizer, prompt, "user"), **row} if prompt else row


def prompt_ids(tokenizer, prompt: Content) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def transcript_length(tokenizer, transcript: Content) -> int:
    if isinstance(transcript, str):
        return len(tokenizer(transcript)["input_ids"]) + 1  # both sides add an end-of-text token
    return len(tokenizer.apply_chat_template(transcript, return_dict=False))


def stage_data(job: Job, source: Path, first_prompts: int | None, prompt_tokens: int | None) -> Counts:
    """Write `job.data` from `source`. With `prompt_tokens`, the prompts are that long, cut from all the file's text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = [from_alpaca(row) if "instruction" in row else row for row in read_rows(source)]
    if prompt_tokens:
        ids = tokenizer(" ".join(str(row["prompt"]) for row in rows))["input_ids"]
        starts = range(0, job.prompts_per_step * prompt_tokens, prompt_tokens)
        rows = [{"prompt": tokenizer.decode(ids[start : start + prompt_tokens])} for start in starts]
    by_prompt: dict[str, list[dict]] = {}
    for row in rows:
        by_prompt.setdefault(json.dumps(row["prompt"]), []).append(row)
    groups = list(by_prompt.values())
    return (
        stage_prompts(job, tokenizer, groups) if job.samples else stage_replies(job, tokenizer, groups[:first_prompts])
    )


def from_alpaca(row: dict) -> dict:
    return {"prompt": f"{row['instruction']}\n\n{row.get('input', '')}".strip(), "completion": row["output"]}


def stage_prompts(job: Job, tokenizer, groups: list[list[dict]]) -> Counts:
    """Keep one step's prompts, spread over the file's lengths.

    The sides shuffle differently. With no more prompts than a step takes, every step sees the same ones.
    """
    prompts = [render(tokenizer, group[0]["prompt"], "user") for group in groups]
    prompts.sort(key=lambda prompt: len(prompt_ids(tokenizer, prompt)))
    count = job.prompts_per_step
    prompts = [prompts[int((index + 0.5) / count * len(prompts))] for index in range(count)]
    write_rows(job.data, ({"prompt": prompt} for prompt in prompts))
    return Counts(sum(len(prompt_ids(tokenizer, prompt)) for prompt in prompts), 0)


def stage_replies(job: Job, tokenizer, groups: list[list[dict]]) -> Counts:
    """Keep the rows that fit, because the sides shorten long ones in different ways."""
    kept, prompt_tokens, reply_tokens = [], 0, 0
    for group in groups:
        prompt = render(tokenizer, group[0]["prompt"], "user")
        start, lengths = len(prompt_ids(tokenizer, prompt)), {}
        for row in group:
            replies = {k: render(tokenizer, row[k], "assistant") for k in REPLIES if k in row}
            sizes = {str(reply): transcript_length(tokenizer, prompt + reply) for reply in replies.values()}
            if len(sizes) == len(replies) and max(sizes.values()) <= job.max_length:
                kept.append({"prompt": prompt, **replies, "length": max(sizes.values())})
                lengths |= sizes
        prompt_tokens += start if lengths else 0
        reply_tokens += sum(length - start for length in lengths.values())
    write_rows(job.data, kept)
    return Counts(prompt_tokens, reply_tokens)


def stage_reward_model(name: str, folder: Path) -> str:
    """A reward model of the policy's size, with a seeded random head."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging, set_seed

    logging.set_verbosity_error()  # the new head is intended
    logging.disable_progress_bar()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    reward = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    reward.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
