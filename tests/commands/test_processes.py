"""Real processes, joined by gloo or NCCL on the loopback address."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import rlhf
from rlhf.errors import UserError
from tests import tiny

ROOT = Path(__file__).parents[2]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
TWO_DEVICES = os.environ if torch.cuda.device_count() > 1 else ON_CPU  # NCCL needs a card for each process
ONE_STEP = {"steps": 1, "max_grad_norm": 1e9, "lora_rank": 0}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(config, *arguments, port=None, **options):
    flags = [
        "--config_file",
        ROOT / "configs" / "accelerate" / f"{config}.yaml",
        "--main_process_port",
        port or free_port(),
    ]
    line = [sys.executable, "-m", "accelerate.commands.launch", *map(str, [*flags, *arguments])]
    return subprocess.Popen(
        line, env={"gpu": os.environ, "gpus": TWO_DEVICES}.get(config, ON_CPU), text=True, **options
    )


@pytest.fixture(scope="module")
def cases(jobs, rl, files, tmp_path_factory):
    """Odd batches of uneven lengths, and batches that leave one process with nothing."""
    lone = tiny.write_rows(tmp_path_factory.mktemp("lone") / "p.jsonl", [{"prompt": "Only this"}])
    made = {name: (name, settings | ONE_STEP) for name, settings in jobs.items()}
    made["ppo"][1]["minibatches"] = 1
    for name in ("sft", "reward", "dpo"):
        made[f"{name}-idle"] = (name, made[name][1] | {"batch_size": 1})
    made["ppo-idle"] = ("ppo", made["ppo"][1] | {"prompts_per_step": 1, "samples_per_prompt": 1, "critic": "separate"})
    made["grpo-lone"] = ("grpo", made["grpo"][1] | {"data": lone, "held_out": 0, "prompts_per_step": 2})
    made["long"] = ("ppo", rl | {"update_epochs": 2, "eval_every": 2, "schedule": "constant"})
    shared = {name: rl[name] for name in ("model", "reward", "data", "max_new_tokens")} | {"max_prompts": 7}
    made["eval"] = ("evaluate", shared | {"reference": jobs["sft"]["model"], "text": files["demonstrations"]})
    made["pairs"] = ("pairs", shared)
    return made


@pytest.fixture(scope="module")
def on_two(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    work = [(command, settings | {"out": str(folder / name)}) for name, (command, settings) in cases.items()]
    command, settings = cases["long"]
    work += [(command, settings | {"out": str(folder / "grown"), "steps": steps}) for steps in (2, 3)]
    (folder / "jobs.json").write_text(json.dumps(work))
    assert launch("gpus", Path(__file__).with_name("worker.py"), folder / "jobs.json").wait(300) == 0
    return folder


def on_one(cases, name, out, **changes):
    command, settings = cases[name]
    return getattr(rlhf, command)(**settings | changes, out=out).out


def assert_alike(first, second):
    """Nested JSON values, with numbers equal up to rounding."""
    if isinstance(first, dict):
        first, second = sorted(first.items()), sorted(second.items())
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_alike(*pair)
    else:
        assert first == (pytest.approx(second, abs=1e-4, rel=1e-3) if isinstance(second, float) else second)


def learning(folder):
    return [{name: value for name, value in row.items() if name != "tokens"} for row in tiny.metrics(folder)]


@pytest.mark.parametrize(
    "name", ["sft", "reward", "dpo", "ppo", "grpo", "sft-idle", "reward-idle", "dpo-idle", "ppo-idle", "grpo-lone"]
)
def test_two_processes_give_the_one_process_gradient_and_agree_on_the_weights(cases, on_two, name, tmp_path):
    expected = tiny.first_gradient(on_one(cases, name, tmp_path))
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(tiny.first_gradient(on_two / name), expected, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(*(torch.load(on_two / name / f"rank{rank}.pt") for rank in (0, 1)), atol=0, rtol=0)
    assert_alike(learning(on_two / name), learning(tmp_path))


def test_two_processes_sample_one_prompt_differently(cases, tmp_path):
    # The test above shows that two processes draw what one does. Here each of these groups is a process's.
    with rlhf.online(**cases["grpo-lone"][1], out=tmp_path) as job:
        job.step()
        first, second = ({played.completion.ids for played in group} for group in job.training.source.latest)
    assert first.isdisjoint(second)


def test_evaluation_and_pairs_are_the_same_on_two_processes(cases, on_two, tmp_path):
    reports = (folder / "report.json" for folder in (on_two / "eval", on_one(cases, "eval", tmp_path / "eval")))
    assert_alike(*(json.loads(report.read_text()) for report in reports))
    assert_alike(
        *(tiny.read_rows(each / "pairs.jsonl") for each in (on_two / "pairs", on_one(cases, "pairs", tmp_path / "p")))
    )


def test_a_run_resumes_exactly_on_two_processes(on_two):
    torch.testing.assert_close(*(torch.load(on_two / name / "rank1.pt") for name in ("grown", "long")), atol=0, rtol=0)


def test_a_run_saved_on_two_processes_resumes_on_one(cases, on_two, tmp_path):
    first_part = learning(on_two / "long")
    resumed, whole = (learning(on_one(cases, "long", out, steps=5)) for out in (on_two / "long", tmp_path))
    assert resumed[:3] == first_part
    assert len(resumed) == 5
    assert_alike([row for row in resumed if row["step"] != 3], [row for row in whole if row["step"] != 3])


def test_the_script_runs_as_two_machines_that_share_no_folder(rl, tmp_path):
    port, outs = free_port(), [tmp_path / "main", tmp_path / "other"]
    machines = [
        launch(
            "machines", "--machine_rank", rank, ROOT / "scripts" / "ppo.py", *tiny.flags(rl | {"out": out}), port=port
        )
        for rank, out in enumerate(outs)
    ]
    assert [machine.wait(300) for machine in machines] == [0, 0]
    assert not outs[1].exists()
    assert_alike(learning(outs[0]), learning(rlhf.ppo(**rl, out=tmp_path / "one").out))
    assert tiny.stock(outs[0] / "model").generate(
        torch.tensor([[50]], device=tiny.DEVICE), min_new_tokens=3, max_new_tokens=3
    ).shape == (1, 4)


def test_killing_one_process_of_the_script_ends_the_job_with_an_error(rl, tmp_path):
    flags = tiny.flags(rl | {"steps": 10**5, "out": tmp_path})
    job = launch("gpus", ROOT / "scripts" / "ppo.py", *flags, stderr=subprocess.DEVNULL)
    while job.poll() is None and not (tmp_path / "metrics.jsonl").exists():
        time.sleep(0.05)
    workers = {each.environ()["RANK"]: each for each in psutil.Process(job.pid).children() if "RANK" in each.environ()}
    workers["1"].kill()
    assert job.wait(120) != 0
    assert not workers["0"].is_running()


def test_stopping_the_launcher_saves_the_last_step_though_a_reward_outlasts_its_patience(rl, tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, pathlib, time\ncalls = []\ndef f(completion_ids):\n    calls.append(1)\n"
        "    if len(calls) == 3 and os.environ['RANK'] == '1':\n"
        "        pathlib.Path(__file__).with_name('stuck').touch()\n        time.sleep(500)\n"
        "    return [ids[0] for ids in completion_ids]"
    )
    flags = tiny.flags(rl | {"reward": f"{tmp_path}/r.py:f", "out": tmp_path / "out"})
    job = launch("gpus", ROOT / "scripts" / "ppo.py", *flags, stderr=subprocess.DEVNULL)
    while job.poll() is None and not (tmp_path / "stuck").exists():
        time.sleep(0.05)
    job.terminate()
    assert job.wait(120) != 0
    assert [path.name for path in (tmp_path / "out" / "checkpoints").iterdir()] == ["step-00000002"]


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_DEEPSPEED=true", "ACCELERATE_MIXED_PRECISION=fp16"])
def test_launch_modes_that_never_ran_are_refused(rl, variable, tmp_path, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    with pytest.raises(UserError, match="not supported"):
        rlhf.ppo(**rl, out=tmp_path)
