"""`rlhf eval`: models beside their reference, on prompts that they have not seen."""

import math
from typing import Any

from rlhf import data
from rlhf.config.schema import EvalSettings
from rlhf.config.validation import plain
from rlhf.data.turns import text_of
from rlhf.evaluation import Candidate, compare
from rlhf.generation import Sampler
from rlhf.models import Policy, Reference
from rlhf.models.loading import check_same_vocabulary, short_name
from rlhf.stages import lineage
from rlhf.stages.examiner import Examined, Examiner
from rlhf.stages.stage import Stage

_MOST_TEXTS = 256


class Evaluation(Stage[EvalSettings]):
    COMMAND = "eval"
    PRODUCT = "report.html"

    def work(self) -> dict[str, Any]:
        settings = self.settings
        reward, judge = self.load_reward(settings), self.load_judge(settings)
        for name in settings.model:
            check_same_vocabulary(name, settings.reference, self.compute)
        reference = Policy.load(settings.reference, self.compute)
        # All models get the first one's ids, since it knows the format that it was trained in.
        policy = Policy.load(settings.model[0], self.compute)
        self.describe(settings.model[0], policy)
        self._seen = set().union(*map(lineage.seen_prompts, settings.model))
        self._prompts = self._unseen(self.prompts(policy, settings.max_new_tokens))
        self._texts = self._held_out_texts(policy)
        self.begin()

        frozen = Reference(reference, adapter_off=False)
        self._examiner = Examiner(frozen, reward, judge, settings, settings.samples_per_prompt, self.cluster)
        names = [*map(short_name, settings.model)]
        baseline, candidates = self._candidate(0, short_name(settings.reference), reference, []), []
        for index, name in enumerate(settings.model):
            policy = Policy.load(name, self.compute) if index else policy
            label = names[index] if names.count(names[index]) == 1 else name
            candidates.append(self._candidate(index + 1, label, policy, lineage.history(name)))

        if shortened := sum(self.cluster.gather([reward.shortened + (judge.shortened if judge else 0)])):
            self.notes["shortened for scoring"] = f"{shortened} texts were beyond a scoring model's context"
        shown = ("model", "reference", "reward", "judge", "temperature", "max_new_tokens", "seed")
        given = {name: value for name, value in plain(settings).items() if name in shown and value is not None}
        notes = {name: ", ".join(value) if isinstance(value, list) else str(value) for name, value in given.items()}
        prompts = [text_of(each.prompt.content) for each in self._prompts]
        report = compare(prompts, baseline, candidates, notes | self.notes)
        self.write_report(report)
        figures = report.to_json()
        return {name: figures[name] for name in ("verdict", "win_rate", "reward", "judge", "kl")}

    def _unseen(self, prompts: list[data.EncodedPrompt]) -> list[data.EncodedPrompt]:
        """In the order of their hashes, which puts first those that every stage holds out."""
        by_hash = dict(sorted({data.prompt_hash(each): each for each in prompts}.items()))
        unseen = [each for key, each in by_hash.items() if key not in self._seen]
        chosen = (unseen or list(by_hash.values()))[: self.settings.max_prompts]
        note = f"{len(chosen)} of {len(by_hash)} distinct prompts"
        if not unseen:
            note += ". NOT HELD OUT: training saw every one, so these figures may flatter the model"
        elif len(unseen) < len(by_hash):
            note += f", leaving out {len(by_hash) - len(unseen)} that training saw"
        if unknown := [short_name(name) for name in self.settings.model if not lineage.seen_prompts(name)]:
            note += f". No run folder says what {', '.join(unknown)} trained on, so these may not be held out"
        self.notes["prompts used"] = note
        self.terminal.say(f"eval: using {note}")
        return chosen

    def _held_out_texts(self, policy: Policy) -> list[data.Transcript]:
        if not self.settings.text and self.data.kind == "prompts":
            return []
        source = data.load(self.settings.text) if self.settings.text else self.data
        unseen = [each for each in source.demonstrations() if data.prompt_hash(each) not in self._seen]
        encoded = policy.codec.encode_demonstrations(
            unseen[:_MOST_TEXTS], self.settings.longest(policy.backbone.context)
        )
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
