"""The text grid world must be a real problem, and its checks must fail on planted faults."""

from dataclasses import replace

import numpy as np
import pytest

from rlhf.cli import main
from rlhf.rollout import Episode, rollout
from rlhf.rollout.session import Session
from rlhf.sanity_checks import text_grid
from rlhf.sanity_checks.text_grid import GRID, OPTIMUM, PROMPT, TOLERANCE, TRAINING
from tests import tiny


def test_no_fixed_list_of_moves_passes_and_random_moves_lose():
    mdp = GRID.mdp
    values = np.zeros((1, mdp.num_states))  # a row for each list of moves
    for _ in range(GRID.max_steps):
        by_first_move = (mdp.probabilities * (mdp.rewards + values[:, mdp.next_states])).sum(-1)
        values = by_first_move.swapaxes(1, 2).reshape(-1, mdp.num_states)
    assert values[:, GRID.start].max() < (1 - 2 * TOLERANCE) * OPTIMUM
    assert values[:, GRID.start].mean() < 0


def test_the_exact_return_is_the_mean_of_real_episodes():
    model = text_grid.tiny_model(0)
    loop = text_grid.online_loop(model, TRAINING["grpo"], 0)
    for _ in range(3):
        loop.step()
    task, seeds = replace(loop.source.task, greedy=True), [(seed,) for seed in range(300)]
    returns = [each.score.total for (each,) in rollout(loop.source.sampler, task, [PROMPT] * len(seeds), seeds, 1)]
    error = np.std(returns) / len(returns) ** 0.5
    assert len(set(returns)) > 3
    assert text_grid.greedy_return(model) == pytest.approx(np.mean(returns), abs=3 * error)


@pytest.mark.parametrize(
    "misplace",
    [lambda rewards: rewards.roll(1), lambda rewards: rewards.sum() * (rewards.new_ones(len(rewards)).diag()[-1])],
    ids=["a turn late", "all at the end"],
)
def test_misplaced_rewards_are_caught(misplace, monkeypatch):
    assert text_grid.turns_in_place(0).passed
    rewards = Episode.rewards
    monkeypatch.setattr(Episode, "rewards", lambda *arguments: misplace(rewards(*arguments)))
    assert not text_grid.turns_in_place(0).passed


def test_observations_that_come_a_turn_late_are_caught(monkeypatch):
    step = Session.step

    def late(session, turn, text):
        before = session.environment.observation(session.environment.grid.state)
        return [message | {"content": before} for message in step(session, turn, text)]

    monkeypatch.setattr(Session, "step", late)
    assert not text_grid.turns_in_place(0).passed


@pytest.mark.parametrize(("misses", "passed"), [(1, True), (2, False)])
def test_the_full_check_needs_four_of_five_seeds(misses, passed, monkeypatch):
    monkeypatch.setattr(text_grid, "trained_return", lambda name, seed: OPTIMUM * (0.94 if seed < misses else 0.96))
    assert text_grid.reaches_optimum("ppo", 0, full=True).passed == passed


def test_users_can_name_it_as_their_environment(tmp_path):
    tiny.save(model := tmp_path / "model")
    tiny.write_rows(data := tmp_path / "rows.jsonl", [{"prompt": "Reach G."}])
    settings = {"model": model, "data": data, "out": tmp_path / "out", "max_new_tokens": 2}
    assert main(["sample", *tiny.flags(settings), "--environment", "rlhf.control:TextGridWorld"]) == 0
    episode = tiny.read_rows(tmp_path / "out" / "completions.jsonl")[0]
    assert episode["prompt"] == "Reach G.\n@../.#./X.G\n" and episode["turns"] > 1
