"""The table of figures, worded once for the page and the terminal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlhf.evaluation.estimates import UNKNOWN, Estimate
from rlhf.evaluation.measures import Contrast, Profile


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""


@dataclass(frozen=True)
class TableRow:
    label: str
    meaning: str
    cells: list[Cell]
    headline: bool = False  # shown in the terminal too


def cell(figure: Estimate | float, spec: str) -> Cell:
    if not isinstance(figure, Estimate):
        return Cell(f"{figure:{spec}}" if math.isfinite(figure) else "–")
    if not figure.low < figure.high:
        return cell(figure.value, spec)
    return Cell(f"{figure.value:{spec}}", f"{figure.low:{spec}} to {figure.high:{spec}}")


def figures(contrasts: Sequence[Contrast]) -> list[TableRow]:
    """A column for the reference, then one a model. A row in which nothing was measured is left out."""
    rows = [*_contests(contrasts), *_profiles([contrasts[0].reference, *(c.model for c in contrasts)])]
    return [row for row in rows if any(each.value not in ("", "–") for each in row.cells)]


def _contests(contrasts: Sequence[Contrast]) -> list[TableRow]:
    def row(label: str, meaning: str, show: Callable[[Contrast], Cell], headline: bool = True) -> TableRow:
        return TableRow(label, meaning, [Cell(""), *map(show, contrasts)], headline)

    def controlled(contrast: Contrast) -> Cell:
        contest = contrast.decisive
        unmatched = contest.win_rate and not contest.controlled
        return Cell("too little overlap") if unmatched else cell(contest.controlled, ".1%")

    scorer = contrasts[0].scorer
    rows = [
        row(
            f"Win rate, by the {scorer}",
            "Ties count half; 50% is no change",
            lambda c: cell(c.decisive.win_rate, ".1%"),
        ),
        row("Controlled for length", "With longer and shorter completions balanced", controlled),
    ]
    if scorer == "judge":
        rows.append(
            row(
                "Win rate, by the reward",
                "Far above the judge's is a warning",
                lambda c: cell(c.by_reward.win_rate, ".1%"),
            )
        )
    return rows


def _profiles(profiles: Sequence[Profile]) -> list[TableRow]:
    def row(label: str, meaning: str, field: str, spec: str, headline: bool = False) -> TableRow:
        return TableRow(label, meaning, [cell(getattr(profile, field), spec) for profile in profiles], headline)

    components = [
        TableRow(
            f"Reward: {name}",
            "One of its parts",
            [cell(p.components.get(name, UNKNOWN), ".3f") for p in profiles],
        )
        for name in profiles[-1].components
    ]
    passes = [
        TableRow(
            f"pass@{k}" if name == "reward" else f"pass@{k}: {name}",
            "A single completion passes" if k == 1 else f"At least one of {k} completions passes",
            [cell(p.pass_at_k.get(name, {}).get(k, UNKNOWN), ".1%") for p in profiles],
            headline=k in (1, max(curve)),
        )
        for name, curve in profiles[-1].pass_at_k.items()
        for k in curve
    ]
    return [
        row("Judge", "A score that training did not optimise", "judge", ".3f", headline=True),
        row("Reward", "The score that training optimised", "reward", ".3f", headline=True),
        *(components if len(components) > 1 else []),
        *passes,
        *_episodes(profiles),
        row("KL, nats a completion", "How far the model moved from the reference", "kl", ".2f", headline=True),
        row("Length, tokens", "Of a completion", "length", ".1f", headline=True),
        row("Completions that stop", "The rest were cut at the token limit", "stopped", ".1%"),
        row("Repetition", "Text that repeats earlier text of its completion", "repetition", ".1%"),
        row("Diversity", "Text that completions to two prompts do not share", "diversity", ".1%"),
        row("Duplicates", "Completions also given to another prompt", "duplicates", ".1%"),
        row(
            "Surprise, nats a token",
            "Of the reference at the completions; lower is more fluent",
            "fluency",
            ".2f",
        ),
        row("Perplexity", "On text that no recorded training saw", "perplexity", ".1f"),
    ]


def _episodes(profiles: Sequence[Profile]) -> list[TableRow]:
    def row(label: str, meaning: str, name: str, spec: str, headline: bool = False) -> TableRow:
        return TableRow(label, meaning, [cell(p.episodes.get(name, UNKNOWN), spec) for p in profiles], headline)

    turns = row("Turns", "Of the model, in an episode", "turns", ".2f", headline=True)
    failures = [
        row("Tool errors", "In an episode", "tool_errors", ".2f"),
        row("Time-outs", "In an episode", "tool_timeouts", ".2f"),
    ]
    if not any(p.episodes.get("tool_calls", UNKNOWN).value > 0 for p in profiles):
        return [turns, *failures]
    return [
        turns,
        row("Tool calls", "In an episode", "tool_calls", ".2f"),
        *failures,
        row("Episodes with a tool", "At least one call succeeded", "with_tool", ".1%", headline=True),
        row("Reward with a tool", "Of those episodes", "reward_with_tool", ".3f", headline=True),
        row(
            "Reward without",
            "If this stays low while more episodes use a tool, the gain comes with the tool",
            "reward_without_tool",
            ".3f",
            headline=True,
        ),
    ]
