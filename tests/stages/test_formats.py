"""What a released version stored still opens. `format_1/` holds two runs that commit eac6857 stopped after step 3."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlhf
from rlhf.errors import UserError
from rlhf.runtime.migrations import named_tensors
from tests import tiny


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    for path in (*tmp_path.glob("*/run.json"), *tmp_path.glob("*/config.yaml")):
        path.write_text(path.read_text().replace("/FOLDER", str(tmp_path)))
    return tmp_path


@pytest.mark.parametrize("command", ["sft", "ppo"])
def test_a_run_of_format_1_goes_on_as_it_would_have(stored, command):
    # All matrices of this model's layers have one shape, so any two could be swapped without an error.
    steps = []
    getattr(rlhf, command)(stored / command / "config.yaml", callbacks=[lambda metrics: steps.append(metrics["step"])])
    assert steps == [3, 4]
    unbroken = tiny.read_rows(stored / f"{command}-unbroken.jsonl")
    for ours, theirs in zip(tiny.metrics(stored / command), unbroken, strict=True):
        names = ours.keys() & theirs.keys() & {"loss", "grad_norm", "reward", "kl", "value_loss", "eval_kl"}
        assert len(names) > 1
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-3, abs=1e-5)


def test_the_chosen_weights_of_format_1_get_the_names_of_their_parameters():
    tensors = {"1.weight": 1, "0.exp_avg": 2, "extra/chosen.1": 3}
    assert named_tensors(tensors, ["a.b", "c"]) == {"weight/c": 1, "exp_avg/a.b": 2, "chosen/c": 3}


def test_a_checkpoint_names_its_tensors_and_is_refused_if_they_are_not_the_models(jobs, tmp_path):
    settings = jobs["sft"] | {"lora_rank": 0, "steps": 1, "out": tmp_path}
    rlhf.sft(**settings)
    path = tmp_path / "checkpoints" / "step-00000001" / "tensors.safetensors"
    tensors = load_file(path)
    for name, weight in tiny.weights(tmp_path).items():
        assert torch.equal(tensors[f"weight/model.{name}"], weight)
    save_file({key.replace("q_proj", "query"): tensor for key, tensor in tensors.items()}, path)
    with pytest.raises(UserError, match=r"does not match the model: they differ in .*query"):
        rlhf.sft(**settings | {"steps": 2})
