"""Says what memory a training job will need before its model loads, and refuses one that cannot fit."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch

from rlhf.config.schema import DPOSettings, OnlineSettings, TrainingSettings
from rlhf.errors import UserError
from rlhf.models import Lora
from rlhf.models.footprint import Plan, Shape, estimate
from rlhf.models.loading import load_config
from rlhf.models.memory import free_bytes
from rlhf.runs.run import Run

_MOST_PROCESSES = 1024
_LORA_RANK = 16
_TYPICAL_CACHE = 32768  # tokens; beyond what the cache holds, requests wait
_TYPICAL_PROMPT = 256  # tokens
_NO_WAY = "Take a smaller model: each process holds a whole copy to compute with, even if training is sharded"


def check_memory(run: Run[TrainingSettings], auto_class: Any, lora: Lora) -> None:
    """Reward models and judges have loaded by now, and count as memory in use."""
    config = load_config(run.settings.model, run.compute)
    try:
        with torch.device("meta"):
            shape = Shape.of(auto_class.from_config(config, trust_remote_code=run.compute.trust_remote_code), lora)
    except Exception:  # whatever is wrong with the model, loading it will say so better
        return
    plan, (in_use, room) = _plan(run, run.compute.tries_bf16(config)), _memory(run.cluster.device)
    need = estimate(shape, plan)
    run.say(
        f"each process needs about {_gb(in_use + need.peak)} of {'GPU ' * plan.on_gpu}memory: {_gb(in_use)} in use, "
        f"{_gb(need.models)} for models, {_gb(need.training)} for training's state and {_gb(need.passes)} for passes"
    )

    def refuse() -> list[None]:
        sure = replace(plan, critic=False)  # a critic may start from a far smaller model
        if (lasting := estimate(shape, sure).lasting) > room:
            ways = _ways(sure, run.cluster.size, lambda other: estimate(shape, other).peak <= room)
            raise UserError(
                f"{run.settings.model} cannot fit: models and training's state take {_gb(lasting)} in each "
                f"process, which has {_gb(room)}. " + (f"It would fit with {', or '.join(ways)}" if ways else _NO_WAY)
            )
        return []

    run.cluster.together(refuse)


def _plan(run: Run[TrainingSettings], bf16: bool) -> Plan:
    settings, cluster = run.settings, run.cluster
    plan = Plan(
        lora_rank=settings.lora_rank,
        shards=0 if cluster.mesh is None else cluster.size,
        bf16=bf16,
        on_gpu=run.compute.on_gpu,
        micro_batch_tokens=settings.micro_batch_tokens or Plan.micro_batch_tokens,
        checkpointing=run.compute.activation_checkpointing,
    )
    if isinstance(settings, DPOSettings | OnlineSettings):  # a reference of another size is not counted
        plan = replace(plan, anchored=isinstance(settings, OnlineSettings) or not settings.reference)
    if isinstance(settings, OnlineSettings):
        group = _TYPICAL_PROMPT + settings.samples_per_prompt * settings.max_new_tokens
        tokens = -(-settings.prompts_per_step // cluster.size) * group
        critic = settings.choices.needs_critic and settings.critic == "separate"
        plan = replace(plan, cache_tokens=min(tokens, settings.kv_cache_tokens or _TYPICAL_CACHE), critic=critic)
    return plan


def _memory(device: torch.device) -> tuple[int, float]:
    """The bytes that this process uses, and the most that it could get besides."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1] - free_bytes(device), free_bytes(device)
    machine = psutil.virtual_memory().total + psutil.swap_memory().total
    return psutil.Process().memory_info().rss, machine / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _ways(plan: Plan, processes: int, fits: Callable[[Plan], bool]) -> list[str]:
    """Changes of which each would do alone. A CPU's processes share its memory, so more of them would not help."""
    counts = range(processes, (_MOST_PROCESSES if plan.on_gpu else processes) + 1)
    changes = {
        "--precision bf16": replace(plan, bf16=True),
        f"--lora-rank {_LORA_RANK}": replace(plan, lora_rank=_LORA_RANK),
        "--critic shared": replace(plan, critic=False),
    }
    if count := next((count for count in counts if fits(replace(plan, shards=count))), 0):
        changes = {f"--sharding fsdp on {count} processes": replace(plan, shards=count)} | changes
    return [name for name, changed in changes.items() if fits(changed)]


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
