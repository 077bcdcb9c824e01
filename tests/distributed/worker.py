"""Runs the jobs of a JSON file in each process, some with a fault on rank 1, and notes what each process held."""

import errno
import gc
import json
import os
import signal
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch

import rlhf
from rlhf.distributed import cluster, launch, sharding
from rlhf.errors import Interrupted, UserError
from rlhf.models import projection
from rlhf.runtime import checkpoints
from rlhf.train.update import Updater

RANK = int(os.environ["RANK"])
VOCABULARY = 260  # on a CPU, the embeddings and the head keep their gradients
sharding.UNIT_SIZE = cluster._BUCKET = 3000  # so that a tiny model has several


def before(owner, name, action):
    """Patches a function to call `action` with its arguments first."""
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    return patch.object(owner, name, wrapped)


def at_call(number, action, rank=1):
    calls = count(1)
    return lambda *_: action() if rank == RANK and next(calls) == number else None


def fail(error):
    def action():
        raise error

    return action


def send(number):
    return lambda: os.kill(os.getpid(), number)


# A backward pass of the tiny Llama calls `_own_grads` 8 times, and the check at load makes one.
FAULTS = {
    "memory": lambda: before(projection, "_own_grads", at_call(8 + 7, fail(torch.OutOfMemoryError()))),
    "refusal": lambda: before(projection, "_own_grads", at_call(8 + 8 + 7, fail(UserError("no")))),
    "disk": lambda: before(checkpoints, "_save_in_turn", at_call(2, fail(OSError(errno.ENOSPC, "full")), rank=0)),
    "signal": lambda: before(Updater, "accumulate", at_call(2, send(signal.SIGTERM))),
    "kill": lambda: before(Updater, "apply", at_call(4, send(signal.SIGKILL))),
}


def run(command, settings, fault):
    notes = {"error": None, "events": ""}

    def note_holdings(updater, *_):
        tensors = [*updater.tensors().values(), *(each.grad for each in updater.parameters)]
        notes["share"] = sum(sharding.local(each).numel() for each in tensors) / sum(each.numel() for each in tensors)
        weights = [weight for unit in sharding.units_of(updater.parameters) for weight in unit.weights]
        notes["bytes_a_weight"] = sum(each.nbytes for each in weights) / max(sum(map(torch.numel, weights)), 1)
        notes["whole_gradients"] = sum(each.grad is not None for each in weights if len(each) != VOCABULARY)

    def event(letter):
        return lambda *_: notes.update(events=notes["events"] + letter)

    with ExitStack() as stack:
        stack.enter_context(before(Updater, "apply", note_holdings))
        stack.enter_context(before(projection, "_own_grads", event("g")))
        stack.enter_context(before(sharding.Unit, "reduce", event("x")))
        stack.enter_context(before(launch.Launched, "start_sum", event("x")))
        if fault:
            stack.enter_context(FAULTS[fault]())
        try:
            getattr(rlhf, command)(**settings)
        except (UserError, Interrupted) as error:
            notes["error"] = str(error)
    if settings["steps"] > 3:  # a collection is slow
        gc.collect()
        notes["units_left"] = sum(type(each) is sharding.Unit for each in gc.get_objects())
    return notes


listing = Path(sys.argv[1])
for name, (command, settings, fault) in json.loads(listing.read_text()).items():
    (listing.parent / f"{name}.{RANK}.json").write_text(json.dumps(run(command, settings, fault)))
