"""One episode of several turns: a growing list of ids, with spans where the policy acted."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import partial

import torch

from rlhf.data.dialogue import Dialogue
from rlhf.data.examples import Ids, Message, Prompt, Transcript, Unusable
from rlhf.data.renderer import Renderer
from rlhf.data.responses import MalformedCall
from rlhf.generation import CompletionOutput
from rlhf.generation.requests import Request
from rlhf.generation.turn_taking import NextTurn
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import Score
from rlhf.rollout.episode import Episode, Turns
from rlhf.rollout.session import Session

_MOST_CHARACTERS_PER_TOKEN = 128  # a text beyond this cannot fit, and is not even tokenized


class Player:
    """`room` is the most tokens that may follow the prompt. All methods run on the sampler's thread."""

    def __init__(
        self,
        session: Session,
        prompt: Prompt,
        dialogue: Dialogue,
        seed: Sequence[int],
        max_new_tokens: int,
        room: int,
    ) -> None:
        self.session, self._prompt, self._dialogue, self._seed = session, prompt, dialogue, seed
        self._max_new_tokens, self.room, self._end = max_new_tokens, room, len(dialogue.ids) + room
        self._ids: Ids = dialogue.ids
        self._spans: list[tuple[int, int]] = []
        self._outputs: list[CompletionOutput] = []
        self._messages: list[Message] = []
        self._limit: str | None = None

    def request(self) -> Request:
        seed = (*self._seed, len(self._spans)) if self._spans else self._seed
        return Request(self._ids, seed, min(self._max_new_tokens, self._end - len(self._ids)))

    def respond(self, output: CompletionOutput, pool: Executor) -> NextTurn | None:
        """Takes a sampled turn, and starts its calls."""
        session, interaction, turn = self.session, self.session.interaction, len(self._spans)
        self._spans.append((len(self._ids), len(self._ids) + len(output.ids)))
        self._ids += output.ids
        self._outputs.append(output)
        self._messages.append(message := self._read(output))
        if session.failure:
            return None
        if calls := message.get("tool_calls"):
            if turn + 1 == interaction.max_turns and session.environment is None:  # nothing would see the results
                self._limit = "max_turns"
                return None
            return partial(self._next_turn, pool.submit(session.call_tools, calls))
        if interaction.steps:
            return partial(self._next_turn, pool.submit(session.step, turn, message["content"]))
        if not output.stopped:
            self._limit = "max_episode_tokens" if len(self._ids) == self._end else "max_new_tokens"
        return None

    def _read(self, output: CompletionOutput) -> Message:
        try:
            return self._dialogue.message(output.ids, calls=output.stopped and bool(self.session.interaction.schemas))
        except MalformedCall:  # as in TRL, it is an ordinary reply
            self.session.counts.update(["tool_calls", "tool_errors"])
            return self._dialogue.message(output.ids, calls=False)

    def _next_turn(self, results: Future[list[Message]]) -> Request | None:
        messages, room = results.result(), self._end - len(self._ids) - 1
        if self.session.failure or self.session.done:
            return None
        if len(self._spans) == self.session.interaction.max_turns:
            self._limit = "max_turns"
            return None
        try:
            may_fit = sum(len(each["content"]) for each in messages) <= room * _MOST_CHARACTERS_PER_TOKEN
            ids = self._dialogue.observation(self._outputs[-1].ids, messages) if may_fit else None
        except Unusable as reason:
            self.session.fail(f"an observation was {reason}")
            return None
        if ids is None or len(ids) > room:
            self._limit = "max_episode_tokens"
            return None
        self._ids += ids
        self._messages += messages
        return self.request()

    def completion(self, renderer: Renderer) -> Completion:
        reply, reasoning = renderer.reply_text(self._outputs[-1].ids), self._messages[-1].get("reasoning_content", "")
        ids = self._ids[len(self._dialogue.ids) :]
        return Completion(
            self._prompt, reply, ids, reasoning, self._messages, self.session.environment, self.session.reward
        )

    def episode(self, completion: Completion, score: Score) -> Episode:
        session, outputs = self.session, self._outputs
        rewards = tuple(session.turn_rewards.get(turn, 0.0) for turn in range(len(outputs)))
        return Episode(
            replace(completion, environment=None),
            Transcript(self._ids, tuple(self._spans)),
            torch.cat([each.logprobs for each in outputs]),
            torch.cat([each.states for each in outputs]),
            self._limit is None,
            score,
            Turns(
                rewards,
                **session.counts,
                limit=self._limit,
                error=session.failure,
            ),
        )
