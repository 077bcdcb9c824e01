"""`rlhf sft`: fine-tuning on demonstrations."""

import statistics

from rlhf import data
from rlhf.commands.cut_off import open_demonstrations
from rlhf.commands.examples import kept, train_and_held_out
from rlhf.commands.models import load_policy, stage_policy, stage_records
from rlhf.commands.supervised import ROWS_TO_WATCH, Fit, fit, free_memory, measure, summarise
from rlhf.config.schema import SFTSettings
from rlhf.distributed.cluster import Cluster
from rlhf.models import Policy
from rlhf.models.policy import action_count
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.train.offline import SFTLoss


def sft(run: Run[SFTSettings]) -> Summary:
    run.data.demonstrations()  # other data is refused before a model loads
    fitted = _train(run)
    free_memory()
    figures, trouble = run.on_main(lambda: _assess(run, fitted)) if fitted.held_out else ({}, None)
    stage_records(run, fitted.lineage, summary := summarise(run, fitted, figures, trouble))
    return summary


def _train(run: Run[SFTSettings]) -> Fit[data.Transcript]:
    policy = load_policy(run)
    longest = run.settings.longest(policy.backbone.context)

    def encode(rows: data.Data) -> list[data.Transcript]:
        encoded = policy.renderer.encode_demonstrations(rows.demonstrations(), longest)
        return open_demonstrations(kept(run, rows.as_demonstrations(), encoded, "rows"))

    fitted = fit(run, policy, SFTLoss(policy, run.cluster), *train_and_held_out(run, encode), measure_start=True)
    stage_policy(run, policy, fitted.lineage)
    return fitted


def _assess(run: Run[SFTSettings], fitted: Fit[data.Transcript]) -> tuple[dict[str, float], str | None]:
    """The export's loss on held-out rows, and what is wrong with it."""
    objective = SFTLoss(Policy.load(str(run.staging / "model"), run.compute), alone := Cluster())
    parts = [rows for rows in (fitted.held_out[:ROWS_TO_WATCH], fitted.held_out[ROWS_TO_WATCH:]) if rows]
    losses = [measure(run, objective, rows, alone)["loss"] for rows in parts]
    loss = statistics.fmean(losses, [sum(map(action_count, rows)) for rows in parts])
    before, after = fitted.at_start["loss"], losses[0]
    trouble = f"it is worse than the starting model: the loss on unseen rows rose from {before:.3f} to {after:.3f}"
    return {"loss": loss}, None if after <= before else trouble
