"""From a run's settings to its optimizer."""

from rlhf.config.schema import TrainingSettings
from rlhf.models import Policy, RewardModel
from rlhf.runs.run import Run
from rlhf.train.update import ParameterGroup, Updater, learning_rate_schedule


def make_updater(
    run: Run[TrainingSettings], model: Policy | RewardModel, steps: int, *others: ParameterGroup
) -> Updater:
    """Says what trains, and at what rate."""
    settings, trainable = run.settings, model.weights.trainable
    trained, total = (sum(each.numel() for each in part) for part in (trainable.values(), model.model.parameters()))
    what = "its own adapter" if settings.continue_adapter else f"LoRA of rank {settings.lora_rank}"
    run.say(
        f"training {what if settings.lora_rank else 'all weights'} ({trained:,} of {total:,} parameters) for "
        f"{steps} steps, at a learning rate of {settings.learning_rate:g} on a {settings.schedule} schedule"
    )
    if (settings.warmup or 0) >= steps:
        run.say(f"the warm-up of {settings.warmup:g} steps outlasts the run, so that rate is never reached")
    return Updater(
        [ParameterGroup("model", trainable, settings.learning_rate, settings.weight_decay), *others],
        schedule=learning_rate_schedule(settings.schedule, steps, settings.warmup),
        max_grad_norm=settings.max_grad_norm,
        cluster=run.cluster,
        retry=run.compute.budget.retry,
    )
