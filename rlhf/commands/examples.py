"""From a run's data to the examples that it uses, with a count of all that it does not."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rlhf import data
from rlhf.commands.cut_off import cut_column
from rlhf.config.schema import PairsSettings, RolloutSettings, SampleSettings, TrainingSettings
from rlhf.errors import UserError
from rlhf.models import Policy
from rlhf.runs.identity import read_data
from rlhf.runs.run import Run
from rlhf.train.order import shuffled

T = TypeVar("T")


def count_units(items: Sequence[object]) -> int:
    """Rows, or for comparisons their pairs."""
    return sum(len(item.comparison.pairs) if isinstance(item, data.EncodedComparison) else 1 for item in items)


def kept(
    run: Run[Any], source: data.Data, encoded: data.Encoded[T], unit: str, columns: Collection[str] = ()
) -> list[T]:
    """Reports all that was dropped, shortened or left unused beside these `columns`. Refuses no rows at all."""
    dropped = [*source.dropped.items(), *encoded.dropped.items()]
    parts = [f"{source.rows} rows read", f"{count_units(encoded.items)} {unit} kept"]
    parts += [f"{encoded.shortened} shortened"] * bool(encoded.shortened)
    parts += [f"{count} dropped ({reason})" for reason, count in dropped]
    name = ", ".join(Path(each).name for each in source.source.split(", "))
    name += " (the second)" * (name in run.notes)
    run.notes[name] = line = ", ".join(parts)
    if not encoded.items:
        raise UserError(f"nothing in {source.source} can be used: {line}. See `rlhf inspect` and max_length.")
    run.say(f"{name}: {line}")
    if unread := ", ".join(source.unread([*columns, cut_column("chosen"), cut_column("rejected")])):
        run.notes[f"{name}, not used"] = unread
        run.say(f"{name}: not used: {unread}")
    return encoded.items


def encode_prompts(
    run: Run[RolloutSettings], policy: Policy, columns: Collection[str], source: data.Data | None = None
) -> list[data.EncodedPrompt]:
    """The prompts of the run's data, each with room for a whole completion. Something reads these `columns`."""
    longest = run.settings.longest_prompt(policy.backbone.context, run.settings.max_new_tokens)
    source = source or run.data
    if source is not run.data and (lacking := (_columns(run.data) & {*columns}) - _columns(source)):
        raise UserError(f"{source.source} lacks the column {min(lacking)}, which data gives your reward or environment")
    return kept(run, source, policy.renderer.encode_prompts(source.prompts(), longest), "prompts", columns)


def _columns(source: data.Data) -> set[str]:
    return {column for prompt in source.prompts() for column in prompt.columns}


def at_most(run: Run[SampleSettings | PairsSettings], prompts: list[T]) -> list[T]:
    """`max_prompts` of them, in their own order."""
    chosen = sorted(shuffled(len(prompts), run.settings.seed, 0)[: run.settings.max_prompts])
    if len(chosen) < len(prompts):
        run.say(f"using {len(chosen)} of {len(prompts)} prompts")
    return [prompts[at] for at in chosen]


def train_and_held_out(run: Run[TrainingSettings], encode: Callable[[data.Data], list[T]]) -> tuple[list[T], list[T]]:
    """The run's examples to train on, and those that are held out or come from `eval_data`."""
    train, held_out = hold_out(run, encode(run.data), run.data)
    return train, encode(read_data(run.settings, "eval_data")) if run.settings.eval_data else held_out


def hold_out(run: Run[TrainingSettings], items: Sequence[T], source: data.Data) -> tuple[list[T], list[T]]:
    train, held_out = data.split(items, run.settings.held_out)
    if not train:
        raise UserError(f"every prompt of {source.source} is held out: lower held_out, or add data")
    if held_out:
        run.say(f"training on {count_units(train)}, holding out {count_units(held_out)}")
    return train, held_out
