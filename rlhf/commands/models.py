"""From a run's settings to its models, and from a trained model to its files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.commands.memory import check_memory
from rlhf.config.common import TemplateOptions
from rlhf.config.schema import DPOSettings, OnlineSettings, SFTSettings, TrainingSettings
from rlhf.config.validation import plain
from rlhf.errors import UserError
from rlhf.models import Compute, Lora, Policy, Reference, RewardModel
from rlhf.models.loading import adapter_base, check_same_vocabulary, load_text_side, load_tokenizer
from rlhf.runs import branch
from rlhf.runs.card import model_card
from rlhf.runs.identity import weights_of
from rlhf.runs.lineage import Lineage, read_lineage
from rlhf.runs.run import Run
from rlhf.runtime.storage import write_text, writing


def text_options(settings: TemplateOptions, model: str, compute: Compute) -> dict[str, Any]:
    """How `model` renders text. New tokens start at random, so a template that brings some is for SFT."""
    options = settings.model_dump(include=set(TemplateOptions.model_fields))
    if settings.chat_template and not isinstance(settings, SFTSettings):
        tokenizer = load_text_side(model, compute, **options)[0].tokenizer
        if new := tokenizer.get_vocab().keys() - load_tokenizer(model, compute).get_vocab().keys():
            raise UserError(
                f"the chat template {settings.chat_template} uses the token {min(new)}, which {model} lacks: "
                "run `rlhf sft` with this template first, and start from its model"
            )
    return options


def trainable_policy(settings: TrainingSettings, compute: Compute, **options: Any) -> Policy:
    options |= text_options(settings, settings.model, compute)
    fresh_tokens = isinstance(settings, SFTSettings)
    return Policy.load(settings.model, compute, lora=_lora(settings), train_fresh_tokens=fresh_tokens, **options)


def trainable_reward_model(
    settings: TrainingSettings, compute: Compute, first_format: int, **options: Any
) -> RewardModel:
    options |= text_options(settings, settings.model, compute)
    if first_format == 1:  # which gave an encoder one text, and not a pair
        options["scoring"] = "text"
    return RewardModel.load(settings.model, compute, lora=_lora(settings), **options)


def _lora(settings: TrainingSettings) -> Lora:
    return Lora(settings.lora_rank, settings.lora_alpha, tuple(settings.lora_targets), settings.continue_adapter)


def load_policy(run: Run[TrainingSettings]) -> Policy:
    """The model to train."""
    check_memory(run, AutoModelForCausalLM, _lora(run.settings))
    describe(run, run.settings.model, policy := trainable_policy(run.settings, run.compute, date=run.date))
    return policy


def load_reward_model(run: Run[TrainingSettings]) -> RewardModel:
    """The reward model to train."""
    check_memory(run, AutoModelForSequenceClassification, _lora(run.settings))
    model = trainable_reward_model(run.settings, run.compute, run.first_format, date=run.date)
    describe(run, run.settings.model, model)
    return model


def load_frozen(run: Run[Any], name: str) -> Policy:
    """A model to sample."""
    policy = Policy.load(name, run.compute, date=run.date, **text_options(run.settings, name, run.compute))
    describe(run, name, policy)
    return policy


def load_reference(run: Run[DPOSettings | OnlineSettings], policy: Policy) -> Reference:
    """The model that the KL is measured to."""
    settings = run.settings
    if not settings.reference:
        return Reference.of_start(policy, settings.model, run.compute)
    check_same_vocabulary(settings.model, settings.reference, run.compute)
    describe(run, f"the reference {settings.reference}", frozen := Policy.load(settings.reference, run.compute))
    if frozen.backbone.context < settings.longest(policy.backbone.context):
        raise UserError(f"the reference's context is {frozen.backbone.context} tokens: set max_length to that or less")
    return Reference(frozen, adapter_off=False)


def describe(run: Run[Any], name: str, model: Policy | RewardModel) -> None:
    """Says where and in what type a model runs."""
    cluster, precision = run.cluster, "bf16" if model.backbone.mode.dtype == torch.bfloat16 else "fp32"
    if len(set(cluster.gather([(precision, model.backbone.shares_prefixes)]))) > 1:
        # They would divide each batch in different ways.
        raise UserError(f"{name} passed its checks on some processes alone: set --precision or --no-speedups")
    place = cluster.device.type + (f", {cluster.size} processes" if cluster.size > 1 else "")
    run.say(f"{name} in {precision} on {place}")


def ancestry(run: Run[TrainingSettings]) -> Lineage:
    """What the model has seen before this run's own steps."""
    lineage = read_lineage(run.settings.model)
    return lineage.joined(branch.ancestry(run)) if run.settings.from_checkpoint else lineage


def save_adapter(
    policy: Policy, settings: TrainingSettings, lineage: Lineage, folder: Path, dtype: torch.dtype | None = None
) -> None:
    policy.weights.save_adapter(folder, dtype)
    policy.renderer.save(folder)
    replace(lineage, base=weights_of(adapter_base(settings.model) or settings.model)).write(folder)


def stage_policy(run: Run[TrainingSettings], policy: Policy, lineage: Lineage) -> None:
    """Writes model/ and adapter/ under the run's staging folder."""

    def write() -> None:
        with writing(run.out / "model"):
            policy.save(run.staging / "model")
            if policy.weights.exports_adapter:
                save_adapter(policy, run.settings, lineage, run.staging / "adapter")

    run.on_main(write)


def stage_records(run: Run[TrainingSettings], lineage: Lineage, summary: Mapping[str, Any]) -> None:
    """Writes what is said of the staged model."""

    def write() -> None:
        card = model_card(run.command.job, plain(run.settings), run.notes, summary)
        write_text(run.staging / "model" / "README.md", card)
        write_text(run.staging / "prompts_seen.json", json.dumps(sorted(lineage.seen)))
        lineage.write(run.staging / "model")

    run.on_main(write)
