"""`rlhf eval`: models beside their reference, on prompts that they have not seen."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from rlhf import data
from rlhf.commands.evaluator import Evaluated, Evaluator
from rlhf.commands.examples import encode_prompts
from rlhf.commands.models import load_frozen
from rlhf.commands.rewards import compared_with, load_reward, report_shortened
from rlhf.commands.tasks import columns_read, load_task
from rlhf.config.schema import EvalSettings
from rlhf.config.validation import plain
from rlhf.evaluation import Candidate, ScoredCompletion, compare
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.evaluation.verdict import NOT_HELD_OUT, Finding
from rlhf.generation import Sampler
from rlhf.models import Policy, Reference
from rlhf.models.loading import check_same_vocabulary, short_name
from rlhf.rollout import Task, require_any_working
from rlhf.runs.identity import read_data
from rlhf.runs.lineage import Lineage, history, lineages, read_lineage
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runs.seen import unseen
from rlhf.runtime.storage import json_line, write_text

_MOST_TEXTS = 256
_SETTINGS_SHOWN = (
    *("model", "reference", "reward", "judge", "temperature", "greedy", "max_new_tokens", "stop", "seed"),
    *("tools", "environment_factory", "max_turns"),
)


def evaluate(run: Run[EvalSettings]) -> Summary:
    settings = run.settings
    task, judge = load_task(run), load_reward(run, "judge")
    for name in settings.model:
        check_same_vocabulary(name, settings.reference, run.compute)
    reference = Policy.load(settings.reference, run.compute)
    policy = load_frozen(run, settings.model[0])  # all models get its ids, as it knows the format that it learned

    known = {name: read_lineage(name) for name in (*settings.model, settings.reference)}
    seen = frozenset().union(*(each.seen for each in known.values()))
    distinct = _distinct(encode_prompts(run, policy, columns_read(run, task, judge)), task)
    prompts, findings = _held_out_prompts(run, distinct, known, seen)
    texts = _held_out_texts(run, policy, seen)
    run.begin()

    frozen = Reference(reference, adapter_off=False)
    evaluator = compared_with(Evaluator(frozen, task, judge, settings.samples_per_prompt, run.cluster), [])
    names = [*map(short_name, settings.model)]
    labels = [short if names.count(short) == 1 else name for short, name in zip(names, settings.model, strict=True)]
    candidates, records = [], []
    for number, name in enumerate([settings.reference, *settings.model]):
        policy = load_frozen(run, name) if number > 1 else policy
        model, label = (policy, labels[number - 1]) if number else (reference, short_name(name))
        sampler, groups = Sampler(model), []
        for span in run.rounds(f"eval {label}", range(len(prompts))):
            groups += evaluator(sampler, prompts, span, settings.seed, number)
            require_any_working([[each.episode for each in group] for group in groups])
        evaluator = evaluator if number else compared_with(evaluator, groups)
        candidates.append(_candidate(label, groups, _perplexity(run, model, texts), history(name) if number else []))
        records += [_record(label if number else "reference", each) for group in groups for each in group]
        del sampler, model

    report_shortened(run, task.reward, judge)
    given = {
        name: value for name, value in plain(settings).items() if name in _SETTINGS_SHOWN and (value or name == "seed")
    }
    notes = {name: ", ".join(value) if isinstance(value, list) else str(value) for name, value in given.items()}
    shown = [data.text_of(each.prompt.content) for each in prompts]
    report = compare(shown, candidates[0], candidates[1:], notes | run.notes, [*_doubts_about_scores(run), *findings])
    run.write_report(report)
    run.on_main(lambda: write_text(run.staging / "completions.jsonl", "".join(map(json_line, records))))
    figures = report.to_json()
    return {name: figures[name] for name in ("verdict", "win_rate", "reward", "judge", "kl")}


def _distinct(prompts: Sequence[data.EncodedPrompt], task: Task) -> list[data.EncodedPrompt]:
    """In the order of their hashes, which puts first those that every command holds out.

    Rows with one prompt are different problems if an environment is reset with other columns, or with a seed.
    """

    def problem(number: int, prompt: data.EncodedPrompt) -> tuple[int, str]:
        if (interaction := task.interaction) is None:
            return data.prompt_hash(prompt), ""
        row = ({"seed": number} if interaction.wants_seed else {}) | dict(prompt.prompt.columns)
        return data.prompt_hash(prompt), repr(interaction.reset_arguments(row))

    return [each for _, each in sorted({problem(*row): row[1] for row in enumerate(prompts)}.items())]


def _held_out_prompts(
    run: Run[EvalSettings], distinct: list[data.EncodedPrompt], known: Mapping[str, Lineage], seen: Set[int]
) -> tuple[list[data.EncodedPrompt], list[Finding]]:
    fresh, findings = unseen(distinct, seen), []
    chosen = (fresh or distinct)[: run.settings.max_prompts]
    note = f"{len(chosen)} of {len(distinct)} distinct prompts"
    unknown = [name for each in known.values() for name in each.unrecorded]
    unknown += [short_name(name) for name in run.settings.model if not known[name].seen]
    if not fresh:
        text = "Training saw every one of these prompts, so a gain on them proves nothing about new ones."
        findings.append(Finding(NOT_HELD_OUT, "doubt", text))
        note += f". NOT HELD OUT. {text}"
    elif len(fresh) < len(distinct):
        note += f", leaving out {len(distinct) - len(fresh)} that training saw"
    if fresh and unknown:
        text = (
            f"Nothing records what {', '.join(dict.fromkeys(unknown))} trained on, so the prompts may not be held out."
        )
        findings.append(Finding(NOT_HELD_OUT, "note", text))
        note += f". {text}"
    run.notes["prompts used"] = note
    run.say(f"using {note}")
    return chosen, findings


def _held_out_texts(run: Run[EvalSettings], policy: Policy, seen: Set[int]) -> list[data.Transcript]:
    settings = run.settings
    if not settings.text and run.data.kind == "prompts":
        return []
    source = read_data(settings, "text") if settings.text else run.data
    texts = unseen(source.replies(), seen)[:_MOST_TEXTS]
    encoded = policy.renderer.encode_demonstrations(texts, settings.longest(policy.backbone.context))
    run.notes["perplexity"] = (
        f"on {len(encoded.items)} unseen texts of {source.source} "
        f"({encoded.shortened} shortened, {sum(encoded.dropped.values())} dropped)"
    )
    return encoded.items


def _doubts_about_scores(run: Run[EvalSettings]) -> Iterator[Finding]:
    """What is known against the reward and the judge. Only the one that decides can withhold "better"."""
    for role in ("reward", "judge"):
        decides = role == "judge" or not run.settings.judge
        for name, known in lineages(getattr(run.settings, role)).items():
            model = f"The {'reward model' if role == 'reward' else 'judge'} {short_name(name)}"
            if known.verdict == ONLY_CHANCE:
                text = f"{model} was {ONLY_CHANCE}, so a higher score from it proves nothing."
                yield Finding("chance", "doubt" if decides else "note", text)
            if role == "reward" and {*known.labelled_by} & {*(run.identity["judge"] or ())}:
                text = "The judge also labelled the reward model's pairs, so it is no independent opinion."
                yield Finding("same_labeller", "note", text)


def _candidate(
    name: str, groups: Sequence[Sequence[Evaluated]], perplexity: float | None, metrics: list[dict[str, Any]]
) -> Candidate:
    flat = [each for group in groups for each in group]
    fluency = -sum(each.reference_logprob for each in flat) / sum(each.episode.tokens for each in flat)
    return Candidate(name, [[*map(_scored, group)] for group in groups], perplexity, fluency, metrics)


def _scored(each: Evaluated) -> ScoredCompletion:
    episode, score = each.episode, each.episode.score
    text = data.text_of(episode.completion.reply)
    turns = episode.completion.messages, episode.turns.counts if episode.turns else None
    return ScoredCompletion(
        text, episode.tokens, episode.stopped, score.total, each.judge, each.kl, score.parts, *turns
    )


def _record(model: str, each: Evaluated) -> dict[str, Any]:
    record, measured = each.episode.record(), {"kl": each.kl} | ({} if each.judge is None else {"judge": each.judge})
    return {"model": model} | {f"data/{name}" if name in measured else name: v for name, v in record.items()} | measured


def _perplexity(run: Run[EvalSettings], policy: Policy, texts: Sequence[data.Transcript]) -> float | None:
    if not texts:
        return None
    rows = run.cluster.map(lambda mine: policy.logprobs([texts[at] for at in mine]), [len(each.ids) for each in texts])
    return math.exp(min(700, -sum(row.sum().item() for row in rows) / sum(map(len, rows))))
