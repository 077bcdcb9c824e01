"""`rlhf eval`: models beside their reference, on prompts that they have not seen."""

import math
from collections.abc import Iterator
from typing import Any

from rlhf import data
from rlhf.commands import lineage
from rlhf.commands.examiner import Examined, Examiner
from rlhf.commands.seen import unseen
from rlhf.commands.stage import Stage, lineages
from rlhf.config.schema import EvalSettings
from rlhf.config.validation import plain
from rlhf.data.turns import text_of
from rlhf.evaluation import Candidate, compare
from rlhf.evaluation.reward_report import ONLY_CHANCE
from rlhf.evaluation.verdict import NOT_HELD_OUT, Finding
from rlhf.generation import Sampler
from rlhf.models import Policy, Reference
from rlhf.models.loading import check_same_vocabulary, short_name

_MOST_TEXTS = 256


class Evaluation(Stage[EvalSettings]):
    COMMAND = "eval"
    OUTPUTS = ("report.html", "report.json")

    def work(self) -> dict[str, Any]:
        settings = self.settings
        reward, judge = self.load_reward(), self.load_judge()
        for name in settings.model:
            check_same_vocabulary(name, settings.reference, self.compute)
        reference = Policy.load(settings.reference, self.compute)
        # All models get the first one's ids, since it knows the format that it was trained in.
        policy = Policy.load(settings.model[0], self.compute, **self.text_options(settings.model[0]))
        self.describe(settings.model[0], policy)
        self._lineages = {name: lineage.read_lineage(name) for name in (*settings.model, settings.reference)}
        self._seen = frozenset().union(*(each.seen for each in self._lineages.values()))
        self._findings = [*self._scorer_findings()]
        self._prompts = self._unseen(self.prompts(policy, settings.max_new_tokens))
        self._texts = self._held_out_texts(policy)
        self.begin()

        frozen = Reference(reference, adapter_off=False)
        self._examiner = Examiner(frozen, reward, judge, settings, settings.samples_per_prompt, self.cluster)
        names = [*map(short_name, settings.model)]
        baseline, candidates = self._candidate(0, short_name(settings.reference), reference, []), []
        for index, name in enumerate(settings.model):
            policy = Policy.load(name, self.compute, **self.text_options(name)) if index else policy
            label = names[index] if names.count(names[index]) == 1 else name
            candidates.append(self._candidate(index + 1, label, policy, lineage.history(name)))

        if shortened := sum(self.cluster.gather([reward.shortened + (judge.shortened if judge else 0)])):
            self.notes["shortened for scoring"] = f"{shortened} texts were beyond a scoring model's context"
        shown = ("model", "reference", "reward", "judge", "temperature", "max_new_tokens", "seed")
        given = {name: value for name, value in plain(settings).items() if name in shown and value is not None}
        notes = {name: ", ".join(value) if isinstance(value, list) else str(value) for name, value in given.items()}
        prompts = [text_of(each.prompt.content) for each in self._prompts]
        report = compare(prompts, baseline, candidates, notes | self.notes, self._findings)
        self.write_report(report)
        figures = report.to_json()
        return {name: figures[name] for name in ("verdict", "win_rate", "reward", "judge", "kl")}

    def _scorer_findings(self) -> Iterator[Finding]:
        """What is known against the reward and the judge. Only the one that decides can withhold "better"."""
        for role in ("reward", "judge"):
            decides = role == "judge" or not self.settings.judge
            for name, known in lineages(getattr(self.settings, role)).items():
                model = f"The {'reward model' if role == 'reward' else 'judge'} {short_name(name)}"
                if known.verdict == ONLY_CHANCE:
                    text = f"{model} was {ONLY_CHANCE}, so a higher score from it proves nothing."
                    yield Finding("chance", "doubt" if decides else "note", text)
                if role == "reward" and {*known.labelled_by} & {*(self.identity["judge"] or ())}:
                    text = "The judge also labelled the reward model's pairs, so it is no independent opinion."
                    yield Finding("same_labeller", "note", text)

    def _unseen(self, prompts: list[data.EncodedPrompt]) -> list[data.EncodedPrompt]:
        """In the order of their hashes, which puts first those that every stage holds out."""
        distinct = [each for _, each in sorted({data.prompt_hash(each): each for each in prompts}.items())]
        fresh = unseen(distinct, self._seen)
        chosen = (fresh or distinct)[: self.settings.max_prompts]
        note = f"{len(chosen)} of {len(distinct)} distinct prompts"
        unknown = [name for each in self._lineages.values() for name in each.unrecorded]
        unknown += [short_name(name) for name in self.settings.model if not self._lineages[name].seen]
        if not fresh:
            text = "Training saw every one of these prompts, so a gain on them proves nothing about new ones."
            self._findings.append(Finding(NOT_HELD_OUT, "doubt", text))
            note += f". NOT HELD OUT. {text}"
        elif len(fresh) < len(distinct):
            note += f", leaving out {len(distinct) - len(fresh)} that training saw"
        if fresh and unknown:
            names = ", ".join(dict.fromkeys(unknown))
            text = f"Nothing records what {names} trained on, so the prompts may not be held out."
            self._findings.append(Finding(NOT_HELD_OUT, "note", text))
            note += f". {text}"
        self.notes["prompts used"] = note
        self.say(f"using {note}")
        return chosen

    def _held_out_texts(self, policy: Policy) -> list[data.Transcript]:
        if not self.settings.text and self.data.kind == "prompts":
            return []
        source = data.load(self.settings.text) if self.settings.text else self.data
        texts = unseen(source.replies(), self._seen)[:_MOST_TEXTS]
        encoded = policy.renderer.encode_demonstrations(texts, self.settings.longest(policy.backbone.context))
        self.notes["perplexity"] = (
            f"on {len(encoded.items)} unseen texts of {source.source} "
            f"({encoded.shortened} shortened, {sum(encoded.dropped.values())} dropped)"
        )
        return encoded.items

    def _candidate(self, number: int, name: str, policy: Policy, history: list[dict[str, Any]]) -> Candidate:
        sampler = Sampler(policy)

        def examine(span: range) -> list[Examined]:
            seeds = [(self.settings.seed, 0, number, index) for index in span]
            return self._examiner(sampler, self._prompts[span.start : span.stop], seeds)

        examined = self.in_rounds(f"eval {name}", len(self._prompts), examine)
        tokens = sum(sample.tokens for each in examined for sample in each.samples)
        fluency = -sum(each.reference_logprob for each in examined) / tokens
        return Candidate(name, [each.samples for each in examined], self._perplexity(policy), fluency, history)

    def _perplexity(self, policy: Policy) -> float | None:
        if not self._texts:
            return None
        rows = self.cluster.map(
            lambda mine: policy.logprobs([self._texts[index] for index in mine]),
            [len(each.ids) for each in self._texts],
        )
        return math.exp(min(700, -sum(row.sum().item() for row in rows) / sum(map(len, rows))))
