"""`rlhf export`: a model from any checkpoint of a run, which may still be training."""

import datetime
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi

from rlhf import data
from rlhf.commands import reward_model
from rlhf.commands.models import save_adapter, trainable_policy, trainable_reward_model
from rlhf.commands.monitor import CHOSEN
from rlhf.config.branch import run_folder, saved_config
from rlhf.config.commands import JOBS
from rlhf.config.fields import PATHS, marked
from rlhf.config.schema import ExportSettings, RewardSettings, TrainingSettings
from rlhf.config.validation import plain, validate
from rlhf.distributed.cluster import Cluster
from rlhf.errors import UserError
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.models import Compute, Policy, RewardModel
from rlhf.runs import branch
from rlhf.runs.card import model_card
from rlhf.runs.identity import check_adapters, differences, model_identity, read_data
from rlhf.runs.lineage import of_checkpoint
from rlhf.runtime import migrations
from rlhf.runtime.checkpoints import State, load_checkpoint
from rlhf.runtime.console import Terminal
from rlhf.runtime.folder import Record, read_run
from rlhf.runtime.ownership import files_under
from rlhf.runtime.storage import new_folder, write_text
from rlhf.train.offline import divided
from rlhf.train.update import copy_tensors

_TYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(settings: ExportSettings) -> Path:
    """Returns the folder that it wrote."""
    folder, terminal, best = run_folder(settings.run), Terminal(), settings.checkpoint == "best"
    path = branch.find_checkpoint(settings.run, None if isinstance(settings.checkpoint, str) else settings.checkpoint)
    state = load_checkpoint(path, Cluster())  # at once, since a live run deletes it in time
    record, trained = _stored_job(folder)
    rows = _calibration_data(settings, trained)
    summary = _best(state, trained, folder) if best else {"exported_step": state["step"]}
    out = _destination(settings, folder, summary["exported_step"])

    with terminal.heartbeat("export"):
        compute = Compute(precision=trained.precision, trust_remote_code=trained.trust_remote_code, say=terminal.say)
        model = _load(record, trained, state, CHOSEN if best else "weight/model.", compute)
        if settings.adapter_only and not model.weights.exports_adapter:
            raise UserError(f"{folder} has no adapter that peft could put on a language model: export the merged model")
        if repository := settings.push_to_hub:  # a missing login should not come to light after the long work
            _on_hub(HfApi().create_repo, repository, private=settings.private, exist_ok=True)
        lineage = of_checkpoint(state, folder).child(set(state.get("validated_on", ()) if best else ()))
        with new_folder(out) as staging:
            if isinstance(model, RewardModel):
                _save_reward_model(model, trained, rows, staging, _TYPES[settings.dtype], compute)
                replace(lineage, verdict=ONLY_CHANCE).write(staging)  # nothing has measured these weights
            elif settings.adapter_only:
                save_adapter(model, trained, lineage, staging, _TYPES[settings.dtype])
            else:
                model.save(staging, _TYPES[settings.dtype])
                lineage.write(staging)
            write_text(staging / "README.md", model_card(record.identity["command"], plain(trained), {}, summary))
        terminal.say(f"export: step {summary['exported_step']} of {folder} is in {out}")
        if repository:
            commit = _on_hub(HfApi().upload_folder, repository, folder_path=out)
            terminal.say(f"export: uploaded as {commit.commit_url}")
    return out


def _stored_job(folder: Path) -> tuple[Record, TrainingSettings]:
    """run.json says what was trained, whatever has been done to config.yaml, which says where its files were."""
    record = read_run(folder)
    assert record
    kind = JOBS[record.identity["command"]].settings
    names = kind.model_fields.keys() - {*marked(kind, *PATHS), "columns"}
    stored = {name: value for name, value in record.identity.items() if name in names}
    trained: Any = validate(kind, saved_config(folder) | stored | {"out": folder})
    if Path(trained.model).is_absolute() and not Path(trained.model).exists():
        raise UserError(f"the run started from {trained.model}, which is gone: put its new place in config.yaml")
    check_adapters({"model": trained.model})
    branch.check_same_start(trained, differences(trained, model_identity(trained, "model"), record), folder)
    return record, trained


def _best(state: State, trained: TrainingSettings, folder: Path) -> dict[str, Any]:
    """What is said of the weights that validation has chosen."""
    state = {**state, **state.get("extra", {})}
    if not state.get("checks"):
        cause = (
            "it had not been validated by then (a finished run's choice is in model/)"
            if hasattr(trained, "reward")
            else "only RL keeps its best weights"
        )
        raise UserError(f"{folder} has no best checkpoint, as {cause}: take last, or a step")
    chosen = state.get("chosen") or migrations.chosen_check(state["checks"], getattr(trained, "kl_budget", None))
    if not chosen:
        raise UserError(f"the best weights of {folder} were scaled up by an earlier release: take last, or a step")
    if not chosen["step"]:
        raise UserError(f"so far, the validation of {folder} prefers the starting model: take last, or a step")
    scaled = {"change_scaled_by": chosen["shrink"]} if chosen["shrink"] < 1 else {}
    return {"exported_step": int(chosen["step"]), "exported_because": "validation chose it", **scaled}


def _destination(settings: ExportSettings, folder: Path, step: int) -> Path:
    traits = ["best"] * (settings.checkpoint == "best") + ["adapter"] * settings.adapter_only
    traits += [settings.dtype] * (settings.dtype != "auto")
    out = Path(settings.out or folder / "exports" / "-".join([f"step-{step}", *traits])).expanduser().absolute()
    if files_under(out):
        raise UserError(f"{out} is not empty: choose another --out")
    return out


def _load(
    record: Record, trained: TrainingSettings, state: State, prefix: str, compute: Compute
) -> Policy | RewardModel:
    """The starting model, with the checkpoint's tensors whose keys begin with `prefix`."""
    date = datetime.date.fromisoformat(record.date)
    model: Policy | RewardModel = (
        trainable_reward_model(trained, compute, record.first_format, date=date)
        if isinstance(trained, RewardSettings)
        else trainable_policy(trained, compute, date=date)
    )
    weights = model.weights.trainable
    state = migrations.checkpoint_state(state, [f"model.{name}" for name in weights])
    stored = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    copy_tensors(stored, weights, needed=weights)
    return model


def _calibration_data(settings: ExportSettings, trained: TrainingSettings) -> data.Data | None:
    if isinstance(trained, RewardSettings):
        return read_data(trained.model_copy(update={"data": settings.data or trained.data}))
    if settings.data:
        raise UserError("the setting data would have no effect: only a reward model is calibrated")
    return None


def _save_reward_model(
    model: RewardModel, trained: Any, rows: Any, out: Path, dtype: torch.dtype | None, compute: Compute
) -> None:
    items = reward_model.encode(model, trained, rows).items
    train = divided(data.split(items, trained.held_out)[0], trained.batch_size)
    reward_model.save(model, out, train, dtype)
    reward_model.calibrated(out, train, trained.seed, compute)


def _on_hub(call: Callable[..., Any], repository: str, **options: Any) -> Any:
    try:
        return call(repo_id=repository, **options)
    except Exception as error:  # its HTTP client's errors have no common base with its own
        raise UserError(f"cannot push to {repository}: {error}") from error
