"""Sharded, replicated and single-process training give one gradient, and each resumes the others' checkpoints."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import rlhf
from benchmarks.sharding import start
from tests import tiny
from tests.commands.test_processes import assert_alike, free_port, launch, learning

WORKER = Path(__file__).with_name("worker.py")
ONE_STEP = {"steps": 1, "max_grad_norm": 1e9, "lora_rank": 0}
GRADIENTS = ["sft", "sft-idle", "sft-lora", "reward", "dpo", "grpo", "grpo-mixed", "ppo", "ppo-idle"]
ON_THREE = ["sft", "sft-idle", "reward", "grpo"]
SHARDED = {"sharding": "fsdp"}


@pytest.fixture(scope="module")
def cases(model, files, rl):
    """Uneven lengths, unequal numbers of micro-batches, and batches that leave a process with nothing."""
    supervised = {"model": model(), "batch_size": 7, "learning_rate": 0.01, "micro_batch_tokens": 40} | ONE_STEP
    sft, pairs = (supervised | {"data": files[name]} for name in ("demonstrations", "pairs"))
    online = rl | ONE_STEP | {"held_out": 0, "micro_batch_tokens": 40}
    lone = {"prompts_per_step": 1, "samples_per_prompt": 1, "critic": "separate", "minibatches": 1}
    # With a tight budget, weights are pulled back after updates, and scaled for validation.
    long = rl | {"lora_rank": 0, "steps": 6, "eval_every": 2, "save_every": 2, "schedule": "constant", "kl_budget": 0.2}
    long |= {"max_new_tokens": 4}
    return {
        "sft": ("sft", sft),
        "sft-idle": ("sft", sft | {"batch_size": 1}),
        "sft-lora": ("sft", sft | {"lora_rank": 2}),
        "sft-bf16": ("sft", sft | {"precision": "bf16", "activation_checkpointing": True}),
        "sft-steps": ("sft", sft | {"steps": 3, "micro_batch_tokens": 1024}),
        "reward": ("reward", pairs),
        "dpo": ("dpo", pairs),
        "grpo": ("grpo", online),
        "grpo-mixed": ("grpo", online | {"sft_data": files["demonstrations"]}),
        "ppo": ("ppo", online | {"minibatches": 1}),
        "ppo-idle": ("ppo", online | lone),
        "long": ("grpo", long | {"learning_rate": 0.003, "keep_checkpoints": 3}),
    }


class Jobs:
    """What the worker is to run, each job in a folder of its name."""

    def __init__(self, cases, folder):
        self.cases, self.folder, self.jobs = cases, folder, {}

    def add(self, name, case=None, fault=None, **changes):
        command, settings = self.cases[case or name]
        self.jobs[name] = command, settings | {"out": str(self.folder / name)} | changes, fault

    def write(self):
        (listing := self.folder / "jobs.json").write_text(json.dumps(self.jobs))
        return str(listing)

    def run(self, processes):
        workers = start([str(WORKER), self.write()], processes, stdout=subprocess.DEVNULL)
        try:
            self.statuses = [worker.wait(900) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
        return self

    def notes(self, name):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob(f"{name}.?.json"))]


@pytest.fixture(scope="module")
def alone(cases, tmp_path_factory):
    """`alone(name)` gives the folder of a case that has run on one process, not sharded."""
    folder = tmp_path_factory.mktemp("alone")

    def get(name):
        command, settings = cases[name]
        return getattr(rlhf, command)(**settings, out=folder / name).out

    return get


def back_to_step_4(source, out):
    """A copy of the long run, as a kill after its fourth step would have left it."""
    shutil.copytree(source, out)
    shutil.rmtree(out / "checkpoints" / "step-00000006")
    tiny.edit_json(out / "run.json", finished=None, running=True)
    return out


@pytest.fixture(scope="module")
def two(cases, alone, tmp_path_factory):
    jobs = Jobs(cases, tmp_path_factory.mktemp("two"))
    for name in (*GRADIENTS, "sft-bf16", "long"):
        jobs.add(name, **SHARDED)
    jobs.add("replicated", "sft-bf16")
    jobs.add("memory", "sft", "memory", **SHARDED)
    jobs.add("memory-replicated", "sft", "memory", micro_batch_tokens=1024)
    for fault in ("refusal", "signal"):
        jobs.add(fault, "sft-steps", fault, **SHARDED)
    jobs.add("disk", "sft-steps", "disk", save_every=1, **SHARDED)
    back_to_step_4(alone("long"), jobs.folder / "from-alone")
    jobs.add("from-alone", "long", **SHARDED)
    jobs.add("killed", "long", "kill", **SHARDED)
    return jobs.run(2)


@pytest.fixture(scope="module")
def three(cases, two, tmp_path_factory):
    """Sharded by Accelerate's config."""
    jobs = Jobs(cases, tmp_path_factory.mktemp("three"))
    for name in ON_THREE:
        jobs.add(name)
    for name, changes in {"from-two": {}, "replicated": {"sharding": "none"}}.items():
        back_to_step_4(two.folder / "long", jobs.folder / name)
        jobs.add(name, "long", **changes)
    jobs.add("branch", "long", from_checkpoint=str(two.folder / "long" / "checkpoints" / "step-00000004"))
    assert launch("fsdp", "--num_processes", 3, WORKER, jobs.write(), stdout=subprocess.DEVNULL).wait(900) == 0
    return jobs


@pytest.fixture(scope="module")
def machines(cases, two, tmp_path_factory):
    """Two machines that share no folder, sharded by Accelerate's config."""
    both, port, launchers = [Jobs(cases, tmp_path_factory.mktemp("machine")) for _ in range(2)], free_port(), []
    shutil.copytree(two.folder / "killed", both[0].folder / "killed")
    for rank, jobs in enumerate(both):
        jobs.add("sft")
        jobs.add("killed", "long")
        flags = [
            *("--num_cpu_threads_per_process", 1),  # as the killed run had, since threads decide the order of sums
            "--num_machines",
            2,
            "--machine_rank",
            rank,
            "--main_process_ip",
            "127.0.0.1",
            "--fsdp_min_num_params",
            9,
        ]
        launchers.append(launch("fsdp", *flags, WORKER, jobs.write(), port=port, stdout=subprocess.PIPE))
    shown = [each.communicate(timeout=900)[0] for each in launchers]
    assert [each.returncode for each in launchers] == [0, 0]
    return both, shown[0]


def assert_same_gradient(folder, expected):
    gradient = tiny.first_gradient(expected)
    assert gradient.abs().max() > 1e-3
    torch.testing.assert_close(tiny.first_gradient(folder), gradient, atol=1e-5, rtol=1e-3)
    assert_alike(learning(folder), learning(expected))


def assert_same_course(folder, expected):
    assert_alike(learning(folder), learning(expected))
    for read in (tiny.weights, tiny.state):
        torch.testing.assert_close(read(folder), read(expected), atol=1e-4, rtol=1e-3)


def saved_steps(folder):
    return [int(path.name[-8:]) for path in sorted(folder.glob("checkpoints/*step-*"))]


@pytest.mark.parametrize(("size", "name"), [*((2, name) for name in GRADIENTS), *((3, name) for name in ON_THREE)])
def test_sharded_processes_each_hold_their_share_and_give_the_one_process_gradient(size, name, alone, request):
    jobs = request.getfixturevalue({2: "two", 3: "three"}[size])
    assert_same_gradient(jobs.folder / name, alone(name))
    assert [notes["whole_gradients"] for notes in jobs.notes(name)] == [0] * size
    if name != "ppo":  # whose small shared critic is replicated
        assert [notes["share"] for notes in jobs.notes(name)] == pytest.approx([1 / size] * size, abs=0.04)


def test_in_bf16_sharded_equals_replicated_and_holds_its_matrices_in_16_bits(two):
    assert_same_gradient(two.folder / "sft-bf16", two.folder / "replicated")
    assert [notes["share"] for notes in two.notes("replicated")] == [1, 1]
    linear, other = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 48), 2 * 32 * tiny.VOCABULARY + 5 * 32
    assert two.notes("sft-bf16")[1]["bytes_a_weight"] == (2 * linear + 4 * other) / (linear + other)


@pytest.mark.parametrize("name", ["sft-bf16", "replicated"])
def test_gradients_are_summed_while_the_backward_pass_goes_on(two, name):
    # A backward pass is eight of the letter g, and an exchange is an x.
    assert any(len(stretch) % 8 for stretch in two.notes(name)[0]["events"].split("x"))


@pytest.mark.parametrize("name", ["memory", "memory-replicated"])
def test_a_process_that_runs_out_of_memory_in_a_backward_pass_changes_no_gradient(two, alone, name):
    assert_same_gradient(two.folder / name, alone("sft"))


@pytest.mark.parametrize(("fault", "cause", "saved"), [("refusal", "no", 1), ("disk", "full", 2), ("signal", "Int", 2)])
def test_a_fault_on_one_process_stops_all_with_the_last_step_saved(two, fault, cause, saved):
    assert [cause in notes["error"] for notes in two.notes(fault)] == [True, True]
    assert saved_steps(two.folder / fault)[-1] == saved


def test_a_sharded_run_pulls_validates_and_exports_as_one_process_does(two, alone):
    assert min(row["kl_pull"] for row in learning(two.folder / "long")) < 1
    assert any(key.startswith("chosen/") for key in tiny.state(two.folder / "long"))
    assert_same_course(two.folder / "long", alone("long"))


def test_each_kind_of_run_resumes_the_checkpoints_of_the_others(cases, alone, two, three, tmp_path):
    assert_alike(learning(three.folder / "branch"), learning(alone("long")))
    on_one = rlhf.grpo(**cases["long"][1], out=back_to_step_4(two.folder / "long", tmp_path / "one")).out
    for folder in (
        on_one,
        two.folder / "from-alone",
        *(three.folder / name for name in ("from-two", "replicated")),
    ):
        assert_same_course(folder, alone("long"))


def test_a_finished_job_frees_its_shards(two):
    assert [notes["units_left"] for notes in two.notes("long")] == [0, 0]


def test_export_reads_a_sharded_checkpoint(two, tmp_path):
    for name, checkpoint in {"sft-bf16": "last", "long": "best"}.items():
        rlhf.export(run=two.folder / name, checkpoint=checkpoint, out=tmp_path / name / "model")
        torch.testing.assert_close(tiny.weights(tmp_path / name), tiny.weights(two.folder / name), atol=0, rtol=0)


def test_a_killed_process_ends_the_job_which_then_resumes_bit_for_bit(two, machines):
    assert two.statuses == [1, -9]
    assert 0 < saved_steps(two.folder / "killed")[-1] < 6
    tiny.assert_identical(machines[0][0].folder / "killed", two.folder / "long")


def test_accelerates_config_shards_over_two_machines(machines, alone):
    (main, other), shown = machines
    assert_same_gradient(main.folder / "sft", alone("sft"))
    assert other.notes("sft")[0]["share"] == pytest.approx(0.5, abs=0.01)
    assert not (other.folder / "sft").exists()
    assert "Accelerate's fsdp_min_num_params is not used" in shown and "fsdp_version" not in shown


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "gpt_oss"])
def test_a_model_stored_in_bf16_trains_alike_with_and_without_masters(family, model, files, tmp_path, request):
    """On one process, and so on a GPU with NCCL."""
    request.addfinalizer(torch.distributed.destroy_process_group)
    settings = ONE_STEP | {"model": tiny.in_bf16(model(family), tmp_path / "model"), "precision": "bf16", "held_out": 0}
    sharded, whole = (
        rlhf.dpo(**settings, data=files["pairs"], sharding=sharding, out=tmp_path / sharding).out
        for sharding in ("fsdp", "none")
    )
    assert_same_gradient(sharded, whole)
    assert learning(sharded)[0]["accuracy"] == pytest.approx(0.5)  # every pair ties, as the reference is exact
