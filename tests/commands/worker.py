"""Runs the jobs of a JSON file in each launched process, and saves the weights that each process ends with."""

import json
import os
import sys
from pathlib import Path

import torch

import rlhf
from rlhf.train.update import Updater

apply = Updater.apply


def apply_and_save(self, step, loss):
    norm = apply(self, step, loss)
    torch.save(
        [each.detach().cpu() for each in self.parameters], Path(settings["out"]) / f"rank{os.environ['RANK']}.pt"
    )
    return norm


Updater.apply = apply_and_save
for command, settings in json.loads(Path(sys.argv[1]).read_text()):
    getattr(rlhf, command)(**settings)
