"""What the user asked of `accelerate launch`. Its workers' environment does not tell that from its defaults."""

import os
import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import yaml

_LAUNCHER = re.compile(r"accelerate(-launch|\.commands\.launch|\.commands\.accelerate_cli)?(\.exe)?")
_FOLLOWED = {  # the FSDP options that sharding follows, with their values
    "fsdp_version": ("2",),
    "fsdp_activation_checkpointing": ("true", "false"),
    "fsdp_offload_params": ("false",),
    "fsdp_reshard_after_forward": ("false",),
    "fsdp_state_dict_type": ("full_state_dict",),
}


@dataclass(frozen=True)
class Asked:
    mixed_precision: str | None = None
    default_threads: bool = False  # the launcher chose OMP_NUM_THREADS, and not the user
    unused: tuple[str, ...] = ()  # options that change nothing here
    fsdp: bool = False
    activation_checkpointing: bool = False


def asked() -> Asked:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    fsdp = _is_on("ACCELERATE_USE_FSDP")
    if precision is None:  # a launcher always sets it
        return Asked(fsdp=fsdp)
    options, environment = _launcher() or (None, {})
    config = _config(options) if options else {}
    if options and not options.mixed_precision and config.get("mixed_precision") is None:
        precision = None
    accumulation = (
        getattr(options, "gradient_accumulation_steps", None)
        or config.get("gradient_accumulation_steps")
        or os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1)
    )
    unused = {
        "gradient_accumulation_steps (batch sizes are global, and micro_batch_tokens sets memory)": (
            str(accumulation) != "1"
        ),
        "dynamo_backend": os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no",
    }
    threads = options is None or options.num_cpu_threads_per_process or "OMP_NUM_THREADS" in environment
    names = [name for name, given in unused.items() if given] + (_unused_by_fsdp(options, config) if fsdp else [])
    return Asked(precision, not threads, tuple(names), fsdp, fsdp and _is_on("FSDP_ACTIVATION_CHECKPOINTING"))


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def _unused_by_fsdp(options: Namespace | None, config: dict[str, Any]) -> list[str]:
    """Of the FSDP options in the config and the flags."""
    flags = {name: getattr(options, name) for name in getattr(options, "nondefault", ()) if name.startswith("fsdp_")}
    given = (config.get("fsdp_config") or {}) | flags
    return sorted(name for name, value in given.items() if str(value).lower() not in _FOLLOWED.get(name, ()))


def cpu_threads() -> int | None:
    """Threads for this process in place of the launcher's default of one, which would leave a CPU's cores idle."""
    import torch

    if os.environ.get("OMP_NUM_THREADS") == "1" and asked().default_threads and not torch.cuda.is_available():
        return max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return None


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


@cache
def _launcher() -> tuple[Namespace, dict[str, str]] | None:
    """The flags and the environment of the `accelerate launch` that started this process."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            for at, word in enumerate(words[:4]):
                if _LAUNCHER.fullmatch(Path(word).name):
                    from accelerate.commands.launch import launch_command_parser

                    flags = words[at + 1 + (words[at + 1 : at + 2] == ["launch"]) :]
                    return launch_command_parser().parse_known_args(flags)[0], parent.environ()
    return None


def _config(options: Namespace) -> dict[str, Any]:
    from accelerate.commands.config import default_config_file

    path = Path(options.config_file or default_config_file)
    return yaml.safe_load(path.read_bytes()) if path.is_file() else {}
