"""How much of what training gained is left when plain transformers loads the export in bf16.

Training's own gain is measured in fp32, on the last checkpoint's weights. Both gains are on the trained texts.
"""

import shutil
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from inputs import prompt_ids, read_rows, render, write_rows
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf

Weighted = list[tuple[float, list[int], int]]
"""Token ids, each with its weight in the measure and the length of its prompt."""


def load(command: str, name: str | Path, dtype: torch.dtype):
    if command == "reward":
        return AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, num_labels=1)
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


@torch.no_grad()
def trained(command: str, base: str, out: Path):
    """The base in fp32 with the checkpoint's weights, and any LoRA added without rounding."""
    model = load(command, base, torch.float32)
    saved = load_file(max(out.glob("checkpoints/step-*")) / "tensors.safetensors")
    for name, weight in model.named_parameters():
        weight.copy_(saved.get(f"weight/model.{name}", weight))
        if (down := f"weight/model.{name.removesuffix('.weight')}.lora_A.default.weight") in saved:
            weight += 2 * saved[down.replace("lora_A", "lora_B")] @ saved[down]
    return model


@torch.no_grad()
def measure(command: str, model, texts: Weighted) -> float:
    """The weighted sum of scores, or of the replies' log-probabilities."""
    total = 0.0
    for weight, ids, start in texts:
        if command == "reward":
            value = model.score(model.base_model(torch.tensor([ids])).last_hidden_state[0, -1])
        else:
            logits = model(torch.tensor([ids])).logits[0, start - 1 : -1].float()
            value = logits.log_softmax(-1).gather(1, torch.tensor(ids[start:])[:, None]).sum()
        total += weight * float(value)
    return total


def kept(command: str, lora_rank: int, base: str, data: Path, out: Path) -> tuple[float, float]:
    tokenizer, texts = AutoTokenizer.from_pretrained(base), []
    settings = {"model": base, "data": data, "out": out, "steps": 12, "held_out": 0, "lora_rank": lora_rank}

    def vowels(prompts: list, completions: list, completion_ids: list) -> list[float]:
        scores = torch.tensor([sum(map(str(each).count, "aeiou")) / 10 for each in completions])
        for prompt, ids, advantage in zip(prompts, completion_ids, scores - scores.mean(), strict=True):
            start = prompt_ids(tokenizer, render(tokenizer, prompt, "user"))
            texts.append((float(advantage), start + ids, len(start)))
        return scores.tolist()

    if command == "grpo":
        rlhf.grpo(**settings, reward=vowels, prompts_per_step=1, max_new_tokens=12)
    else:
        getattr(rlhf, command)(**settings, batch_size=2)
        for row in read_rows(data):
            prompt = render(tokenizer, row["prompt"], "user")
            for weight, side in ((1, "chosen"), (-1, "rejected"))[: 1 if command == "sft" else 2]:
                ids = tokenizer.apply_chat_template(
                    prompt + render(tokenizer, row[side], "assistant"), return_dict=False
                )
                texts.append((weight, ids, len(prompt_ids(tokenizer, prompt))))
    ends = {torch.float32: trained(command, base, out), torch.bfloat16: load(command, out / "model", torch.bfloat16)}
    # A reward model's head starts at zero.
    starts = [0 if command == "reward" else measure(command, load(command, base, dtype), texts) for dtype in ends]
    return tuple(measure(command, end, texts) - start for end, start in zip(ends.values(), starts, strict=True))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--data", type=Path, required=True, metavar="FILE", help="pairs, of which short ones are taken")
    args = parser.parse_args()
    rows = {str(row["prompt"]): row for row in sorted(read_rows(args.data), key=lambda row: -len(str(row)))}
    lines = []
    with TemporaryDirectory() as folder:
        write_rows(data := Path(folder, "pairs.jsonl"), sorted(rows.values(), key=lambda row: len(str(row)))[:12])
        for command in ("sft", "dpo", "grpo", "reward"):
            for lora_rank in (16, 0):
                gained, served = kept(command, lora_rank, args.model, data, out := Path(folder, "run"))
                lines.append(f"{command}, lora_rank {lora_rank}: {served:.1f} of {gained:.1f}, {served / gained:.0%}")
                shutil.rmtree(out)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
