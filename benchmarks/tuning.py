"""The fastest settings found for TRL. They change how it computes a step, never what it computes."""

from dataclasses import dataclass, replace

from job import Job


@dataclass(frozen=True)
class Tuning:
    micro_batch: int = 4
    """Rows or pairs in a forward pass; 0 takes the whole step at once."""
    autocast: bool = False
    """In bf16, keep fp32 weights under autocast, in place of bf16 weights."""
    grouping: str = "random"
    """The trainer's `train_sampling_strategy`."""
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    """TRL's default of 128 suits GPU kernels; on a CPU it only adds tokens."""
    head_chunk: int | None = 2048
    """Vocabulary entries in a tile of TRL's fused head. Its own value overflows a CPU's cache."""
    cache: str | None = None
    """The `cache_implementation` of `generate`."""
    compile_generate: bool = False
    """TRL turns this off. It needs the static cache."""
    continuous_batching: bool = False
    """On a GPU, with CUDA graphs."""
    cudnn_attention: bool = True
    """PyTorch's default on new cards. It plans anew for each length, which is every token of `generate`."""
    attention: str = "sdpa"
    """On a CPU in bf16, training was faster with eager attention."""
    optimizer: str = "adamw_torch_fused"
    compile: bool = False
    """Needs a C++ compiler, and some minutes. Steps that compile are not timed."""
    keep_freed_memory: bool = True
    """Stop glibc from handing each large tensor back to the kernel, only to fault it in again."""

    def environment(self) -> dict[str, str]:
        names = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_") if self.keep_freed_memory else ()
        compiler = {"ACCELERATE_DYNAMO_BACKEND": "inductor"} if self.compile else {}  # PPO ignores `torch_compile`
        return dict.fromkeys(names, str(2**32)) | compiler


BY_LENGTH = "group_by_length"
CPU = {
    ("grpo", "fp32"): Tuning(micro_batch=4),
    ("grpo", "bf16"): Tuning(micro_batch=4, attention="eager", compile=True),
    ("ppo", "fp32"): Tuning(micro_batch=2),
    ("ppo", "bf16"): Tuning(micro_batch=4, attention="eager"),  # compiled, it was no faster
    ("reward", "fp32"): Tuning(micro_batch=2, grouping=BY_LENGTH),
    ("reward", "bf16"): Tuning(micro_batch=2, grouping=BY_LENGTH, attention="eager", compile=True),
    ("dpo", "fp32"): Tuning(micro_batch=1),
    ("dpo", "bf16"): Tuning(micro_batch=1, attention="eager"),  # compiled, 1.12.0 fails under LoRA
    ("sft", "fp32"): Tuning(micro_batch=2, padding_free=True),
    ("sft", "bf16"): Tuning(micro_batch=1, attention="eager", compile=True),
    ("sample", "fp32"): Tuning(),
    ("sample", "bf16"): Tuning(),
}


# None of these has been measured, so each that applies is run, and the fastest counts.
_CUDA = Tuning(micro_batch=32, head_chunk=None, cudnn_attention=False, keep_freed_memory=False)
CUDA = {
    "continuous": replace(_CUDA, continuous_batching=True),
    "generate": _CUDA,
    "static": replace(_CUDA, cache="static", compile_generate=True),
    "compiled": replace(_CUDA, compile=True),
}


def candidates(job: Job, device: str) -> dict[str, Tuning]:
    """TRL's settings to try for `job`, by name."""
    if device == "cpu":
        return {"tuned": CPU[job.command, job.precision]}
    if job.command == "grpo":
        return {name: CUDA[name] for name in ("generate", "continuous", "static")}
    grouped = {"grouping": BY_LENGTH} if job.command == "reward" else {}
    return {name: replace(CUDA[name], **grouped) for name in ("generate", "compiled")}
