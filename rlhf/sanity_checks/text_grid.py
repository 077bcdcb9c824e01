"""A tiny language model plays the grid world as text, and has to reach the return that value iteration gives.

The floor is slippery, so that no fixed list of moves comes close: the model has to read each observation.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product, zip_longest

import torch

from rlhf.algorithms import PRESETS
from rlhf.control import TextGridWorld, finite_horizon_values
from rlhf.control.text_gridworld import MOVE_WORDS
from rlhf.data import EncodedPrompt, Ids, Prompt, Transcript
from rlhf.rollout import Interaction, Task
from rlhf.sanity_checks.outcome import Outcome
from rlhf.sanity_checks.tiny import TinyModel, Training
from rlhf.train.experience import Experience
from rlhf.train.online import OnlineLoop

TOLERANCE = 0.05  # of the optimal return

WORLD = TextGridWorld()
GRID = WORLD.grid
MAPS = {state: WORLD.observation(state).strip() for state in range(len(GRID.cells)) if not GRID.mdp.terminal[state]}
WORDS = ("<stop>", "Play.", *MOVE_WORDS, *MAPS.values())
PROMPT = EncodedPrompt(Prompt("Play."), (1,))
OPTIMUM = float(finite_horizon_values(GRID.mdp, GRID.max_steps)[GRID.start])

TRAINING = {
    "ppo": Training(replace(PRESETS["ppo"], entropy_coef=0.05), 30, 6, 8, 7e-3),
    "grpo": Training(replace(PRESETS["grpo"], entropy_coef=0.05, minibatches=2), 35, 6, 8, 7e-3),
}


def tiny_model(seed: int) -> TinyModel:
    return TinyModel(WORDS, seed, layers=1)


def online_loop(model: TinyModel, training: Training, seed: int) -> OnlineLoop[Transcript]:
    interaction = Interaction(
        environment_factory=TextGridWorld,
        max_turns=GRID.max_steps,
        max_episode_tokens=4 * GRID.max_steps,
        timeout=60,
        concurrent_calls=1,  # a step takes microseconds, so more threads would only cost time
    )
    return model.online_loop(Task(None, max_new_tokens=1, interaction=interaction), [PROMPT], training, seed)


@torch.no_grad()
def greedy_return(model: TinyModel) -> float:
    """The exact expected return of the likeliest replies, summed over every history. No rollout code takes part."""
    stock, mdp, total = model.stock_model(), GRID.mdp, 0.0
    chances: dict[tuple[Ids, int], float] = {(PROMPT.ids, GRID.start): 1.0}  # of the ids so far with a state
    for _ in range(GRID.max_steps):
        histories = [(*ids, WORDS.index(MAPS[state])) for ids, state in chances]
        replies = stock(torch.tensor(histories)).logits[:, -1].argmax(-1).tolist() if histories else []
        following: dict[tuple[Ids, int], float] = defaultdict(float)
        for ((_, state), chance), history, reply in zip(chances.items(), histories, replies, strict=True):
            moves = WORLD.moves(WORDS[reply])
            shares = chance * mdp.probabilities[state, moves] / len(moves)
            total += (shares * mdp.rewards[state, moves]).sum()
            for end, share in zip(mdp.next_states[state, moves].flat, shares.flat, strict=True):
                if end in MAPS:
                    following[(*history, reply), end] += share
        chances = following
    return float(total)


def impossible_turns(episode: Experience[Transcript]) -> int:
    """The turns whose observation, reply, reward and next observation are no outcome of the MDP."""
    words, mdp = [WORDS[token] for token in episode.trace.ids], GRID.mdp
    seen, replies = ([words[start + shift] for start, _ in episode.trace.spans] for shift in (-1, 0))
    impossible = 0
    for before, reply, reward, after in zip_longest(seen, replies, episode.rewards.tolist(), seen[1:]):
        impossible += not any(
            MAPS[state] == before and after in (None, MAPS.get(end)) and math.isclose(paid, reward, abs_tol=1e-6)
            for state, move in product(MAPS, WORLD.moves(reply))
            for end, paid in zip(mdp.next_states[state, move], mdp.rewards[state, move], strict=True)
        )
    return impossible


def turns_in_place(seed: int) -> Outcome:
    """Learning cannot show this: with no discount, a reward on the wrong turn leaves the best policy as it is."""
    episodes = online_loop(tiny_model(seed), TRAINING["ppo"], seed).source.collect(0).episodes
    turns, impossible = sum(len(each.trace.spans) for each in episodes), sum(map(impossible_turns, episodes))
    return Outcome("Text grid: turns that the MDP rules out", "0", f"{impossible} of {turns}", not impossible)


def trained_return(name: str, seed: int) -> float:
    model = tiny_model(seed)
    loop = online_loop(model, TRAINING[name], seed)
    for _ in range(TRAINING[name].steps):
        loop.step()
    return greedy_return(model)


def reaches_optimum(name: str, seed: int, *, full: bool = False) -> Outcome:
    least = (1 - TOLERANCE) * OPTIMUM
    if full:
        solved = sum(trained_return(name, each) >= least for each in range(seed, seed + 5))
        return Outcome(
            f"Text grid, {name}: within {TOLERANCE:.0%} of the optimum", "≥ 4 of 5 seeds", f"{solved} of 5", solved >= 4
        )
    title, measured = f"Text grid, {name}: return (optimum {OPTIMUM:.3f})", trained_return(name, seed)
    return Outcome(title, f"≥ {least:.3f}", f"{measured:.3f}", measured >= least)


def checks(seed: int, *, full: bool) -> Iterator[Outcome]:
    yield turns_in_place(seed)
    yield from (reaches_optimum(name, seed, full=full) for name in TRAINING)
