"""Plays episodes of several turns side by side, from making their environments to closing them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlhf.data.dialogue import Dialogue
from rlhf.data.examples import EncodedPrompt, Prompt, Unusable
from rlhf.data.limits import as_kept
from rlhf.generation import Sampler
from rlhf.models import Policy
from rlhf.rollout.episode import Episode
from rlhf.rollout.interaction import Interaction
from rlhf.rollout.player import Player
from rlhf.rollout.session import Session
from rlhf.rollout.task import Task
from rlhf.runtime.signals import held
from rlhf.runtime.stopwatch import Stopwatch

_MOST_OPEN = 512  # episodes at a time, each with its environment and its thread
_Start = tuple[Prompt, Sequence[int], Sequence[int]]  # an episode's prompt, and the seeds of its tokens and its reset


def play(
    sampler: Sampler,
    task: Task,
    interaction: Interaction,
    prompts: Sequence[EncodedPrompt],
    seeds: Sequence[Sequence[int]],
    environment_seeds: Sequence[Sequence[int]],
    samples: int,
    stopwatch: Stopwatch,
) -> list[Episode]:
    """`samples` episodes for each prompt, one after another."""
    interaction.check(sampler.policy.renderer)
    episodes: list[Episode] = []
    groups, size = list(zip(prompts, seeds, environment_seeds, strict=True)), max(1, _MOST_OPEN // samples)
    for start in range(0, len(groups), size):
        starts = [
            (prompt.prompt, (*seed, number), for_reset)
            for prompt, seed, for_reset in groups[start : start + size]
            for number in range(samples)
        ]
        with _sessions(interaction, len(starts)) as (sessions, pool):
            with stopwatch.timing("sample"):
                players = _reset(sampler.policy, task, starts, sessions, pool)
                _take_turns(sampler, task, players, pool)
            with stopwatch.timing("score"):
                list(pool.map(Session.score, sessions))
                completions = {each: each.completion(sampler.policy.renderer) for each in players}
                working = [each for each in players if not each.session.failure]
                scores = dict(zip(working, task.scores([completions[each] for each in working]), strict=True))
        interaction.note([outcome for each in sessions for outcome in each.outcomes])
        episodes += [  # `close` may have failed too
            each.episode(completions[each], task.no_score if each.session.failure else scores[each]) for each in players
        ]
    return episodes


@contextmanager
def _sessions(interaction: Interaction, count: int) -> Iterator[tuple[list[Session], Executor]]:
    """However the block ends, calls in progress are given up and every environment is closed."""
    stopping: Future[None] = Future()
    sessions = [Session(interaction, stopping) for _ in range(count)]
    pool = ThreadPoolExecutor(interaction.concurrent_calls)
    try:
        yield sessions, pool
    finally:
        with ThreadPoolExecutor(interaction.concurrent_calls) as closing, held():
            stopping.set_result(None)
            pool.shutdown(cancel_futures=True)
            for session in sessions:
                closing.submit(session.close)


def _reset(
    policy: Policy, task: Task, starts: Sequence[_Start], sessions: Sequence[Session], pool: Executor
) -> list[Player]:
    """Resets all environments side by side. Episodes that begin alike share one prompt."""
    interaction, context = sessions[0].interaction, policy.backbone.context
    rows = [_row(prompt, seed, interaction) for prompt, _, seed in starts]
    opened: dict[tuple[int, str], tuple[Prompt, Dialogue]] = {}
    players = []
    for (prompt, seed, _), session, observation in zip(
        starts, sessions, pool.map(Session.reset, sessions, rows), strict=True
    ):
        try:
            if (key := (id(prompt), observation)) not in opened:
                content = interaction.opening(prompt.content, observation)
                opened[key] = as_kept(prompt, content), policy.renderer.dialogue(content)
            shown, dialogue = opened[key]
            if len(dialogue.ids) >= context:
                raise Unusable(f"{len(dialogue.ids)} tokens long, and the model reads {context}")
        except Unusable as reason:
            session.fail(f"with its tools and first observation, the prompt is {reason}")
            shown, dialogue = prompt, policy.renderer.dialogue(prompt.content)
        # A failed episode still gets one token, so that it has the shape of any other.
        room = 1 if session.failure else min(interaction.max_episode_tokens, context - len(dialogue.ids))
        players.append(Player(session, shown, dialogue, seed, task.max_new_tokens, room))
    return players


def _row(prompt: Prompt, seed: Sequence[int], interaction: Interaction) -> dict[str, Any]:
    """A group's episodes get one seed, so that they start alike."""
    group_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
    return ({"seed": group_seed} if interaction.wants_seed else {}) | {**prompt.columns, "prompt": prompt.content}


def _take_turns(sampler: Sampler, task: Task, players: Sequence[Player], pool: Executor) -> None:
    sampler.take_turns(
        [each.request() for each in players],
        lambda index, output: players[index].respond(output, pool),
        most_added=max(each.room for each in players),
        temperature=task.temperature,
        greedy=task.greedy,
        stop=task.stop,
    )
