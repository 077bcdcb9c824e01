"""`--from`: a run that begins at a checkpoint of another, with Adam's state and the same KL reference."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.config.branch import run_folder
from rlhf.config.fields import Mark, marked
from rlhf.config.schema import TrainingSettings
from rlhf.errors import UserError
from rlhf.runs.identity import differences
from rlhf.runs.lineage import Lineage, of_checkpoint
from rlhf.runs.run import Run
from rlhf.runtime.checkpoints import State
from rlhf.runtime.folder import Identity, Record, RunFolder, read_run
from rlhf.runtime.storage import checkpoint_name, read_lines, read_record, saved_checkpoints

_DATA_ORDER = {"data", "batch_size", "seed", "held_out", "max_length"}
_KL_SETTINGS = {"kl_coef", "kl_budget"}
_KL_UNITS = {"reward", "reward code", "reward_weight", "advantage_scale"}  # in which a budget's coefficient was found


def find_checkpoint(place: str | Path, step: int | None = None) -> Path:
    """The checkpoint at `place`, or in a run's folder the one of `step` or the newest."""
    folder, path = run_folder(place), Path(place).expanduser().absolute()
    saved = saved_checkpoints(folder / "checkpoints")
    name = path.name if path.parent.name == "checkpoints" else checkpoint_name(step) if step else None
    if step and name != checkpoint_name(step):
        raise UserError(f"{place} names a checkpoint already, and it is not that of step {step}")
    if not saved:
        raise UserError(f"{folder} has no checkpoint")
    if name and name not in (each.name for each in saved):
        raise UserError(
            f"{folder} has no checkpoint {name}, only {', '.join(each.name for each in saved)} "
            "(keep_checkpoints says how many stay)"
        )
    return folder / "checkpoints" / name if name else saved[-1]


def origin(run: Run[TrainingSettings]) -> Path | None:
    """The checkpoint that a run branches from, if it can."""
    if not (place := run.settings.from_checkpoint):
        return None

    def find() -> Path:
        path = find_checkpoint(place)
        if (job := _record(path).identity["command"]) != run.command.job:
            raise UserError(f"{place} is of a run of {job}, so {run.command.name} cannot branch from it")
        check_same_start(run.settings, _differences(run, path), path.parents[1])
        return path

    return run.on_main(find)


def check_same_start(settings: TrainingSettings, changed: Identity, folder: Path) -> None:
    """A checkpoint holds only what trains, so it means something else on another model or adapter."""
    fixed = marked(settings, Mark.START)
    if names := [name for name in changed if name.split()[0] in fixed]:
        raise UserError(f"the checkpoints of {folder} belong to another {names[0]}: it was {changed[names[0]]}")


def ancestry(run: Run[TrainingSettings]) -> Lineage:
    """What the steps before the branch saw. Once it has a checkpoint, it no longer needs the run that it left."""
    own = run.on_main(lambda: saved_checkpoints(run.out / "checkpoints"))
    path: Any = own[-1] if own else origin(run)
    return run.on_main(lambda: of_checkpoint(read_record(path / "state.json"), path.parents[1]))


def check_length(run: Run[TrainingSettings], checkpoint: Path, done: int, steps: int) -> None:
    """`steps` counts the `done` before the branch too, which must not come as a surprise."""
    if done >= steps:
        raise UserError(
            f"{checkpoint.parents[1]} is already at step {done}, and the branch would end at step {steps}: "
            "give it more --steps, or name an earlier checkpoint"
        )
    reordered = run.on_main(lambda: _differences(run, checkpoint)).keys() & _DATA_ORDER
    if reordered and run.settings.steps is None:
        raise UserError(
            f"with another {min(reordered)}, epochs cannot be counted from the first run's start: give the branch "
            f"--steps, which includes the {done} that are done"
        )
    run.say(f"branching from {checkpoint}, for steps {done + 1} to {steps}")


def adapted(run: Run[TrainingSettings], checkpoint: Path, stored: State, fresh: State) -> State:
    """The stored state, but `fresh` in those parts that no longer hold under the branch's settings."""
    changed = run.on_main(lambda: _differences(run, checkpoint)).keys()
    if not changed:
        return stored
    kept = {key: value for key, value in stored.items() if key in ("step", "draws", "skipped") or "/model." in key}
    kept = {key: value for key, value in kept.items() if not key.startswith("chosen/")}  # under other settings
    if "chosen" in fresh:  # in their place, the weights at the branch compete with the start and all later ones
        kept |= {"chosen": {"step": stored["step"], "shrink": 1.0}, "watched_from": stored["step"]}
        kept |= {key.replace("weight/", "chosen/", 1): kept[key] for key in stored if key.startswith("weight/model.")}
    critic = {key for key in fresh if "/critic." in key}
    if critic == {key for key in stored if "/critic." in key}:
        kept |= {key: stored[key] for key in critic}
    if changed & _KL_SETTINGS or (changed & _KL_UNITS and getattr(run.settings, "kl_budget", None)):
        kept["kl_ramp"] = 1.0  # the policy is already under way
    else:
        kept |= {key: value for key, value in stored.items() if key.startswith("kl_")}
    return fresh | kept | {"unconcluded": stored["unconcluded"]}


def copy_logs(checkpoint: Path, sizes: Mapping[str, int], folder: RunFolder) -> None:
    """A branch's history begins with the steps up to its checkpoint."""
    for name, size in sizes.items():
        if (log := checkpoint.parents[1] / name).exists():
            folder.log(name, read_lines(log, size))


def _record(checkpoint: Path) -> Record:
    record = read_run(checkpoint.parents[1])
    assert record
    return record


def _differences(run: Run[TrainingSettings], checkpoint: Path) -> Identity:
    now = {name: value for name, value in run.identity.items() if name != "from_checkpoint"}
    return differences(run.settings, now, _record(checkpoint))
