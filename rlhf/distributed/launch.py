"""The cluster that Accelerate provides, with its trackers."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import InitProcessGroupKwargs, gather_object
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from rlhf.distributed.cluster import Cluster
from rlhf.distributed.launcher import asked
from rlhf.errors import UserError

T = TypeVar("T")

_SHARED_STATES = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]


class Launched(Cluster):
    """The processes that `accelerate launch` started, or this one alone on its best device.

    Models are not wrapped in DistributedDataParallel. Processes run different numbers of micro-batches,
    even none, so `GradientSum` takes its place. `sharding` is the setting of that name.
    """

    _LONGEST_WAIT = timedelta(hours=2)  # for another process; a slow reward can outlast NCCL's ten minutes
    _WAIT_AFTER_ERROR = timedelta(seconds=20)

    def __init__(self, trackers: Sequence[str] = (), folder: Path | None = None, sharding: str = "none") -> None:
        for tracker in trackers:
            if not find_spec(tracker):
                raise UserError(f"the tracker {tracker} is not installed: pip install {tracker}")
        if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) not in ("no", "bf16"):
            raise UserError(f"mixed_precision {precision} is not supported: use bf16 or no")
        for mode in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
            if os.environ.get(f"ACCELERATE_USE_{mode}", "").lower() == "true":
                raise UserError(f"{mode} launches are not supported: use a data-parallel or FSDP config")
        self.asked, self._logged_step = asked(), 0
        self._states: list[dict[str, Any]] = [{} for _ in _SHARED_STATES]
        # A process group that exists is used, and a new one stays for later calls. Accelerate wraps no model, so its
        # own FSDP plugin stays out.
        with self._own_state(), patch.dict(os.environ, ACCELERATE_USE_FSDP="false"):
            self._accelerator = Accelerator(
                cpu=not torch.cuda.is_available(),
                log_with=list(trackers) or None,
                project_dir=folder,
                dynamo_backend="no",  # nothing is compiled through Accelerate, and a backend would turn on TF32
                kwargs_handlers=[InitProcessGroupKwargs(timeout=self._LONGEST_WAIT)],
            )
            self.rank = self._accelerator.process_index
            self.size = self._accelerator.num_processes
            self.device = self._accelerator.device
        if self.device.type == "cpu":
            self.device = torch.device("cpu")  # Accelerate numbers it, and tensors do not
        if sharding == "fsdp" or (sharding == "auto" and self.asked.fsdp):
            self._make_mesh()

    def _make_mesh(self) -> None:
        if not torch.distributed.is_initialized():
            backend = torch.distributed.get_default_backend_for_device(self.device)
            torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        if torch.distributed.get_world_size() != self.size:
            raise UserError("sharding needs the processes that `accelerate launch` or torchrun started")
        self.mesh = init_device_mesh(self.device.type, (self.size,))
        self.gather([])  # the next line has little patience
        self._after_error = torch.distributed.new_group(backend="gloo", timeout=self._WAIT_AFTER_ERROR)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """Accelerate has one state for the whole process. Outside these blocks it is the calling program's."""
        with ExitStack() as stack:
            for shared, own in zip(_SHARED_STATES, self._states, strict=True):
                stack.enter_context(patch.dict(shared, own, clear=True))
                stack.callback(own.update, shared)
            yield

    def gather(self, items: list[T]) -> list[T]:
        with self._own_state():
            return gather_object(items)

    def start_sum(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        if self.size == 1:
            return lambda: None
        total = torch.cat([part.flatten().to(self.device) for part in tensors])
        exchange = torch.distributed.all_reduce(total, async_op=True)

        def finish() -> None:
            exchange.wait()
            for part, summed in zip(tensors, total.split([part.numel() for part in tensors]), strict=True):
                part.copy_(summed.view_as(part))

        return finish

    def all_agree(self, value: object) -> bool:
        values: list[object] = [None] * self.size
        try:  # in a group of its own, since others may be waiting in another exchange of the first
            torch.distributed.all_gather_object(values, value, self._after_error)
        except RuntimeError:  # one is gone, or did not come
            return False
        return all(each == value for each in values)

    def start_tracking(self, settings: Mapping[str, Any], run_id: str, logged_step: int) -> None:
        """Goes on with the trackers' run of this id, which already has the steps up to `logged_step`."""
        if not self.is_main:  # Accelerate would start a run of Weights & Biases or Trackio on every process
            return
        simple = {name: v if isinstance(v, int | float | str) else json.dumps(v) for name, v in settings.items()}
        options = {
            "tensorboard": {"purge_step": logged_step + 1},
            "wandb": {"id": os.environ.get("WANDB_RUN_ID", run_id), "resume": "allow"},
            "trackio": {"name": run_id, "resume": "allow"},
        }
        project = os.environ.get("WANDB_PROJECT") if "wandb" in map(str, self._accelerator.log_with) else None
        with self._own_state():
            self._accelerator.init_trackers(project or "rlhf", simple, options)
        self._logged_step = logged_step

    def track(self, step: int, metrics: Mapping[str, float]) -> None:
        if step > self._logged_step:
            figures = {name: value for name, value in metrics.items() if name != "step"}  # Trackio reserves that name
            with self._own_state():
                self._accelerator.log(figures, step=step)

    def end_tracking(self) -> None:
        # Accelerate's own `end_training` would also end the process group, which later stages need.
        with self._own_state():
            for tracker in self._accelerator.trackers:
                tracker.finish()
