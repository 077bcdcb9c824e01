"""The line about memory before a model loads, and the refusal of a job that cannot fit."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rlhf
from rlhf.commands import memory
from rlhf.errors import UserError
from rlhf.models import Lora, Policy
from rlhf.models.footprint import Plan, Shape, estimate
from rlhf.train.update import ParameterGroup, Updater
from tests import tiny


def shape_of(folder):
    with torch.device("meta"):
        return Shape.of(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)), Lora(0))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("rank", [0, 3])
def test_the_estimate_has_the_bytes_that_the_optimizer_allocates(model, family, rank):
    policy = Policy.load(model(family), tiny.compute(), lora_rank=rank)
    updater = Updater([ParameterGroup("model", policy.weights.trainable, 0.1)])
    held = [*updater.tensors().values(), *(each.grad for each in updater.parameters)]
    assert estimate(shape_of(model(family)), Plan(rank)).training == sum(each.nbytes for each in held if each.dim())


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_read(files, tmp_path, capsys):
    folder = tiny.save(tmp_path / "model")
    tiny.edit_json(tmp_path / "model" / "config.json", hidden_size=2**19, intermediate_size=2**21)
    with pytest.raises(UserError, match=r"cannot fit.*Take a smaller model"):
        rlhf.sft(model=folder, data=files["demonstrations"], lora_rank=0, out=tmp_path / "out")
    assert re.search(r"each process needs about \d{6}\.\d GB", capsys.readouterr().out)


def test_the_refusal_names_only_changes_that_would_fit():
    shape = Shape(7 * 10**9, 10**9, 5 * 10**8, 5 * 10**8, 2_600_000, 2_600_000, 4096, 32, 65536)

    def ways(room, **plan):
        return memory._ways(Plan(**plan), 2, lambda plan: estimate(shape, plan).peak <= room)

    # Models and passes take 26.3 GB, which leaves room for a third of the 128 GB that training holds.
    assert ways(80e9) == ["--sharding fsdp on 3 processes", "--lora-rank 16"]
    assert ways(80e9, on_gpu=False) == ["--lora-rank 16"]
    assert ways(10e9) == []


def test_a_critic_whose_size_is_not_yet_known_causes_no_refusal(rl, tmp_path, monkeypatch):
    needed = estimate(shape_of(rl["model"]), Plan(0, bf16=False, on_gpu=False, anchored=True)).lasting
    settings = rl | {"lora_rank": 0, "steps": 1, "critic": "separate", "precision": "fp32"}
    monkeypatch.setattr(memory, "_memory", lambda device: (0, 1.3 * needed))
    assert rlhf.ppo(**settings, out=tmp_path / "fits").model.exists()
    monkeypatch.setattr(memory, "_memory", lambda device: (0, 0.5 * needed))
    with pytest.raises(UserError, match="cannot fit"):
        rlhf.ppo(**settings, out=tmp_path / "refused")
