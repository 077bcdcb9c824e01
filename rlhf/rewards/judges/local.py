"""A causal model on our engine as a grader: one forward pass, in which the cases share the rubric's opening."""

import datetime
import math
import re
import sys
from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.data.examples import Demonstration, Ids, Prompt, shared_length
from rlhf.data.tokens import BREAK
from rlhf.errors import UserError
from rlhf.models import Compute, Policy
from rlhf.rewards.judges.quoting import Case, question
from rlhf.rewards.judges.rubric import Rubric

_NO_THINKING = {"enable_thinking": False, "thinking": False}  # as Qwen and as DeepSeek name the switch
_LEAST_MASS = 0.1  # of all grades together; below it, the model was about to say something else


class LocalGrader:
    def __init__(self, rubric: Rubric, name: str, compute: Compute, date: datetime.date | None) -> None:
        self._rubric, self._name, self._say = rubric, name, compute.say
        self._policy = Policy.load(rubric.model, compute, format="chat", date=date)
        self.shortened = self.ungraded = 0
        self._has_warned = False
        added = [token for token in self._policy.renderer.tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._added = re.compile(f"(?={'|'.join(map(re.escape, added)) or '(?!)'})(.)", re.DOTALL)
        self._lead, scores = self._grade_tokens()
        self._tokens, self._scores = [*scores], torch.tensor([*scores.values()], dtype=torch.float64)
        self._context = self._policy.backbone.context
        if len(self._encoded(dict.fromkeys(rubric.placeholders, ""))) > self._context:
            raise UserError(f"the rubric of the judge {name} is beyond its model's context of {self._context} tokens")

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        """The expected score of each case, under the probabilities of the grades as the answer's first token."""
        rows = [*map(self._fitted, cases)]
        fitting = [*dict.fromkeys(filter(None, rows))]
        self.ungraded += rows.count(())
        if not fitting:
            return [math.nan] * len(rows)
        backbone = self._policy.backbone
        logprobs = torch.stack(backbone.map(fitting, lambda batch: self._logprobs([fitting[at] for at in batch])))
        if (mass := logprobs.exp().sum(1).mean()) < _LEAST_MASS and not self._has_warned:
            self._has_warned = True
            self._say(
                f"The judge {self._name} would begin its answer with a grade only {mass:.1%} of the time, so its "
                "scores may mean little. End the rubric by asking for the grade alone."
            )
        expected = dict(zip(fitting, (logprobs.double().softmax(1) @ self._scores).tolist(), strict=True))
        return [expected.get(ids, math.nan) for ids in rows]

    @torch.no_grad()
    def _logprobs(self, sequences: Sequence[Ids]) -> Sequence[Tensor]:
        """[grade tokens] for each sequence of one micro-batch."""
        head = self._policy.head
        states = self._policy.backbone.hidden(sequences, [[len(ids) - 1] for ids in sequences])
        tiles = [head.logits(states[tile], 1.0).log_softmax(-1)[:, self._tokens] for tile in head.tiles(len(states))]
        return torch.cat(tiles).cpu().unbind()

    def _fitted(self, case: Case) -> Ids:
        """The longest texts lose their middles until the case fits the context. If it never does, it has no ids."""
        if len(ids := self._encoded(case)) <= self._context:
            return ids
        limits = range(len(question(self._rubric, case)))
        too_long = bisect_left(limits, True, key=lambda limit: len(self._encoded(case, limit)) > self._context)
        self.shortened += too_long > 0
        return self._encoded(case, too_long - 1) if too_long else ()

    def _encoded(self, case: Case, limit: int | None = None) -> Ids:
        text = self._added.sub(rf"\1{BREAK}", question(self._rubric, case, limit))
        encoded = self._policy.renderer.encode_prompts([_asking(text)], sys.maxsize)
        if not encoded.items:
            raise UserError(f"the judge {self._name} cannot read its rubric: {', '.join(encoded.dropped)}")
        return encoded.items[0].ids + self._lead

    def _grade_tokens(self) -> tuple[Ids, dict[int, float]]:
        """The ids that all grades begin with, if any, and the score of each token that then begins one grade."""
        written = [*map(self._answer, self._rubric.grades)]
        lead = written[0][: shared_length(min(written), max(written))]
        owners: dict[int, str] = {}
        for grade, ids in zip(self._rubric.grades, written, strict=True):
            if (other := owners.setdefault(ids[len(lead)], grade)) != grade:
                raise UserError(f"the grades {other} and {grade} begin with the same token for the judge {self._name}")
        for grade in self._rubric.grades:  # "yes" and " Yes" count as Yes, if they are one token
            forms = [grade] if len(grade) == 1 else [grade, grade.lower(), grade.capitalize(), grade.upper()]
            for ids in (self._answer(space + form) for form in forms for space in ("", " ")):
                if ids[:-2] == lead and len(ids) > 1:
                    owners.setdefault(ids[-2], grade)
        return lead, {token: self._rubric.grades[grade] for token, grade in owners.items()}

    def _answer(self, text: str) -> Ids:
        """The ids with which the model would give this answer, and stop."""
        encoded = self._policy.renderer.encode_demonstrations([Demonstration(_asking("?"), text)], sys.maxsize)
        if not encoded.items:
            raise UserError(f"the judge {self._name} cannot give the grade {text!r}: {', '.join(encoded.dropped)}")
        return encoded.items[0].ids[slice(*encoded.items[0].spans[0])]


def _asking(text: str) -> Prompt:
    return Prompt([{"role": "user", "content": text, "chat_template_kwargs": _NO_THINKING}])
