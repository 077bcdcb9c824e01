"""What the user asks of the launcher and the trackers."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from accelerate.utils import LoggerType
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rlhf
from rlhf.config.common import RuntimeOptions
from rlhf.distributed import launcher
from rlhf.runs.run import start
from rlhf.runtime.host import borrowed


def test_a_worker_learns_what_was_asked_of_the_real_launcher(tmp_path):
    (config := tmp_path / "c.yaml").write_text("distributed_type: 'NO'\nnum_processes: 1\nmixed_precision: 'no'")
    (script := tmp_path / "s.py").write_text("from rlhf.distributed.launcher import asked\nprint(asked())")
    flags = ["--config_file", config, "--gradient_accumulation_steps", "4", "--dynamo_backend", "inductor"]
    line = [sys.executable, "-m", "accelerate.commands.launch", *flags, script]
    shown = subprocess.check_output(line, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    assert "mixed_precision='no', default_threads=False" in shown
    assert "gradient_accumulation_steps" in shown and "dynamo_backend" in shown


@pytest.mark.parametrize(
    ("flags", "precision", "threads"),
    [([], "auto", 6), (["--mixed_precision=no"], "fp32", 6), (["--num_cpu_threads_per_process", "1"], "auto", None)],
)
def test_only_the_launchers_own_defaults_are_replaced(flags, precision, threads, tmp_path, monkeypatch):
    (config := tmp_path / "c.yaml").write_text("num_processes: 1")
    words = [
        "python",
        "/bin/accelerate",
        "launch",
        "--config_file",
        str(config),
        *flags,
        "s.py",
        "--mixed_precision=no",
    ]
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [SimpleNamespace(cmdline=lambda: words, environ=dict)])
    monkeypatch.setattr(launcher, "_launcher", launcher._launcher.__wrapped__)
    monkeypatch.setattr(launcher, "_cores", lambda: 6)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cluster, _, compute = start(RuntimeOptions())
    assert compute.precision == precision
    with borrowed():
        assert torch.get_num_threads() == (threads if threads and cluster.device.type == "cpu" else 1)


def killed_and_resumed(settings):
    with pytest.raises(ZeroDivisionError):
        rlhf.sft(**settings, steps=5, save_every=2, callbacks=[lambda metrics: 1 / (metrics["step"] - 3)])
    shutil.rmtree(settings["out"] / "checkpoints" / "step-00000003")  # which a kill would not have saved
    rlhf.sft(**settings, steps=5, save_every=2)


def test_tensorboard_gets_each_step_once(model, files, tmp_path):
    killed_and_resumed({"model": model(), "data": files["demonstrations"], "trackers": "tensorboard", "out": tmp_path})
    events = [event for file in tmp_path.glob("rlhf/events*") for event in LegacyEventFileLoader(str(file)).Load()]
    assert sorted(event.step for event in events for value in event.summary.value if value.tag == "loss") == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_weights_and_biases_gets_one_run_in_the_users_project(model, files, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(__spec__=True))
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", lambda: [LoggerType.WANDB])
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    killed_and_resumed({"model": model(), "data": files["demonstrations"], "trackers": "wandb", "out": tmp_path})
    first, second = wandb.init.call_args_list
    assert first == second == mock.call(project="mine", id=mock.ANY, resume="allow")
    assert [call.kwargs["step"] for call in wandb.init().log.call_args_list] == [1, 2, 3, 4, 5]

    # Another job that takes over the folder of a failed one is another run, from its first step.
    settings = {"model": model(), "data": files["demonstrations"], "trackers": "wandb", "out": tmp_path / "failed"}
    with pytest.raises(ZeroDivisionError):
        rlhf.sft(**settings, callbacks=[lambda metrics: 1 / 0])
    shutil.rmtree(tmp_path / "failed" / "checkpoints")
    failed = wandb.init.call_args
    rlhf.sft(**settings, seed=1, steps=1)
    assert wandb.init.call_args != failed
    assert [call.kwargs["step"] for call in wandb.init().log.call_args_list[5:]] == [1, 1]
