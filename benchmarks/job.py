"""One piece of work, described once for both sides, and the log of its steps."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    """An `rlhf` command and its flags. A flag left at None does not apply, or keeps its default."""

    command: str
    model: str = ""
    data: str = ""
    out: str = ""
    config: str | None = None
    reward: str | None = None
    reward_label: str | None = None
    precision: str = "fp32"
    seed: int = 0
    held_out: float = 0
    steps: int | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    lora_rank: int | None = None
    batch_size: int | None = None
    max_length: int | None = None
    prompts_per_step: int | None = None
    samples_per_prompt: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    kl_coef: float | None = None
    update_epochs: int | None = None
    minibatches: int | None = None
    critic: str | None = None
    tools: str | None = None
    max_turns: int | None = None

    @property
    def samples(self) -> bool:
        """Whether the model writes its own replies, in place of reading them from the data."""
        return self.command in ("grpo", "ppo", "sample")

    @property
    def rows_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt if self.samples else self.batch_size

    def arguments(self) -> list[str]:
        flags = {name: value for name, value in asdict(self).items() if value is not None}
        return [flags.pop("command"), *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]

    def log(self, **metrics: float) -> None:
        with Path(self.out, "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)

    def logged(self) -> list[dict]:
        """The training steps so far. A line that is still being written is left out."""
        path = Path(self.out, "metrics.jsonl")
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [step for step in map(json.loads, lines) if "step_seconds" in step]
