"""A tool or environment that raises, exits or hangs costs its episode or stops the run. Every environment is closed."""

import asyncio
import math
import os
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from rlhf.data import Prompt
from rlhf.errors import Interrupted, UserError
from rlhf.generation import Sampler
from rlhf.models import Policy
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import require_any_working
from rlhf.rollout.worker import Worker
from rlhf.runtime.signals import interruptible
from tests import tiny
from tests.rollout.scripted import CONTROL_TOKENS, call, interaction, play

TEXT = "smollm2"
NEVER = threading.Event()
FAULTS = {"raises": lambda: 1 / 0, "exits": sys.exit, "hangs": lambda: NEVER.wait(30)}


def results(episode):
    return [each["content"] for each in episode.completion.messages if each["role"] == "tool"]


def attempt(fault: str) -> str:
    """Goes wrong.

    Args:
        fault: How.
    """
    return FAULTS[fault]() if fault else "fine"


async def attempt_async(fault: str) -> str:
    """Goes wrong.

    Args:
        fault: How.
    """
    return await asyncio.sleep(30) if fault == "hangs" else attempt(fault)


@pytest.fixture
def game():
    """A class whose second object has the fault `game.fault` in the method `game.where`."""
    numbers = count()

    class Game:
        closed, where, fault, faulty = [], None, "raises", {1}

        def __init__(self):
            self.number = next(numbers)
            self._pass("__init__")

        def reset(self):
            self._pass("reset")

        def step(self, text):
            self._pass("step")
            return "on", 1.0, False, False, {}

        def get_reward(self):
            self._pass("get_reward")
            return 10

        def close(self):
            self.closed.append(self.number)
            self._pass("close")

        def _pass(self, method):
            if method == self.where and self.number in self.faulty:
                self.fault() if callable(self.fault) else FAULTS[self.fault]()

    return Game


@pytest.mark.parametrize(("template", "tool"), [*((each, attempt) for each in CONTROL_TOKENS), (TEXT, attempt_async)])
def test_a_tool_that_fails_gives_an_observation_and_is_counted(speaking, template, tool):
    faults, said = [*FAULTS, ""], []
    sampler = speaking(template, [*(call(template, tool.__name__, fault=each) for each in faults), "."])
    (episode,) = play(sampler, tools=[tool], timeout=1, say=said.append)
    errors = ["division by zero", "SystemExit", "No answer in 1 s."]
    assert results(episode) == [*(str({"error": each}) for each in errors), "fine"]
    assert episode.turns.counts == {"turns": 5, "tool_calls": 4, "tool_errors": 2, "tool_timeouts": 1}
    assert len(said) == 1 and "raised ZeroDivisionError" in said[0]


@pytest.mark.parametrize("template", ["qwen2_5", TEXT])
def test_the_models_mistakes_are_counted(speaking, template):
    wrong = [call(template, "close"), call(template, "attempt", other=1), '<tool_call>{"name": 1}</tool_call>']
    (episode,) = play(speaking(template, wrong), tools=[attempt])
    assert "Tool close not found" in results(episode)[0] and "argument" in results(episode)[1]
    assert episode.turns.counts == {"turns": 3, "tool_calls": 3, "tool_errors": 3, "tool_timeouts": 0}


def test_a_loop_that_never_ends_is_ended(speaking):
    left = threading.Event()

    def spin() -> str:
        """Spins."""
        try:
            while True:
                pass
        finally:
            left.set()

    play(speaking(TEXT, [call(TEXT, "spin"), "."]), tools=[spin], timeout=0.2)
    assert left.wait(30)


@pytest.mark.parametrize("spins", [True, False])
def test_an_async_call_that_never_awaits_holds_up_no_later_one(spins):
    over = threading.Event()

    async def block():
        while not over.wait(0.01 if spins else None):
            pass

    async def loop():
        return asyncio.get_running_loop()

    first = Worker(30).call(loop)
    try:
        with ThreadPoolExecutor() as pool:
            for blocked in [pool.submit(Worker(0.3).call, block) for _ in range(2)]:
                assert blocked.exception().error is None
        assert (Worker(5).call(loop) is first) == spins
    finally:
        over.set()


def test_a_tool_that_never_works_stops_the_run(speaking, monkeypatch):
    monkeypatch.setattr("rlhf.rollout.interaction._CALLS_TO_SUCCEED", 3)
    sampler = speaking(TEXT, lambda sample, turn: call(TEXT, "attempt", fault="raises" * (sample < 3)))
    play(sampler, samples=4, tools=[attempt], max_turns=2, concurrent_calls=1)  # its last call works
    with pytest.raises(UserError, match=r"(?s)all 3 calls.*attempt raised ZeroDivisionError.*test_calls.py"):
        play(sampler, samples=3, tools=[attempt], max_turns=2)


@pytest.mark.parametrize(
    ("template", "where", "fault"),
    [
        *((TEXT, where, "raises") for where in ("__init__", "reset", "step", "get_reward", "close")),
        *((template, "step", "exits") for template in CONTROL_TOKENS),
        (TEXT, "step", "hangs"),
        (TEXT, "close", "hangs"),
    ],
)
def test_an_environment_that_fails_costs_its_episode_and_is_closed(speaking, game, template, where, fault):
    game.where, game.fault = where, fault
    episodes = play(speaking(template, ["."] * 2), samples=3, environment_factory=game, max_turns=2, timeout=1)
    (failed,) = [each for each in episodes if each.turns.error]
    assert math.isnan(failed.score.total) and failed.record()["error"].startswith(f"Game.{where}")
    assert (failed.turns.tool_errors, failed.turns.tool_timeouts) == (fault != "hangs", fault == "hangs")
    assert [each.score.total for each in episodes if each is not failed] == [12, 12]
    assert sorted(game.closed) == ([0, 2] if where == "__init__" else [0, 1, 2])


@pytest.mark.parametrize("where", ["reset", "step"])
def test_an_environment_that_always_fails_stops_the_run_with_the_cause(speaking, game, where):
    game.where, game.faulty = where, {0, 1}
    with pytest.raises(UserError, match=rf"(?s)all 2 episodes failed: Game.{where} raised ZeroDiv.*test_calls.py"):
        require_any_working([play(speaking(TEXT, ["."]), samples=2, environment_factory=game)])
    assert sorted(game.closed) == [0, 1]


def test_a_first_observation_beyond_the_context_costs_its_episode_and_is_told(speaking, game):
    game.reset, said = lambda self: "x" * 3000 * bool(self.number), []
    options = {"environment_factory": game, "max_turns": 1, "concurrent_calls": 1, "say": said.append}
    episodes = play(speaking(TEXT, ["."]), samples=3, **options)
    assert [math.isnan(each.score.total) for each in episodes] == [False, True, True]
    assert len(said) == 1 and "the model reads 2048" in said[0]


def test_environments_are_closed_after_ctrl_c_and_after_a_reward_that_raises(speaking, game):
    sampler, reward = speaking(TEXT, ["."]), WeightedReward([FunctionReward(lambda completions: 1 / 0, ())])
    with pytest.raises(UserError, match="ZeroDivisionError"):
        play(sampler, samples=1, environment_factory=game, max_turns=1, reward=reward)
    game.where, game.fault = "step", staticmethod(lambda: os.kill(os.getpid(), signal.SIGINT) or NEVER.wait(600))
    with pytest.raises(Interrupted), interruptible():
        play(sampler, samples=3, environment_factory=game, max_turns=1, timeout=600)
    assert sorted(game.closed) == [0, 1, 2, 3]


class Ledger:
    """In TRL's form. Its connection works only on the thread that made it."""

    def __init__(self):
        self._db, self.done = sqlite3.connect(":memory:"), False

    def reset(self, goal, seed, **row):
        self._goal, self.seed, self.row = goal, seed, row
        return f" Reach {goal}."

    def step(self, by: int) -> int:
        """Adds one.

        Args:
            by: To what.
        """
        (self._total,) = self._db.execute("select ? + 1", (by,)).fetchone()
        self.done = self._total == self._goal
        return self._total

    async def get_reward(self):
        return float(self.done)

    def close(self):
        self._db.close()


def test_an_environments_methods_are_its_tools_and_its_reward_joins_the_others(speaking):
    class Seen:
        name = "seen"

        def __call__(self, completions):
            self.environments = [each.environment for each in completions]
            return [5.0] * len(completions)

    sampler = speaking(TEXT, lambda sample, turn: call(TEXT, "step", by=turn) if sample else "No.")
    options = {"prompt": Prompt("Go.", {"goal": 2}), "reward": WeightedReward([seen := Seen()], [2])}
    idle, busy = play(sampler, samples=2, environment_factory=lambda: Ledger(), **options)
    assert [each["function"]["name"] for each in busy.completion.prompt.content[0]["tools"]] == ["step"]
    assert busy.completion.prompt.content[0]["content"] == "Go. Reach 2."
    assert (idle.score.total, busy.score.total, busy.score.parts) == (10, 11, {"seen": 5, "Ledger": 1})
    assert results(busy) == ["1"] and busy.turns.counts["turns"] == 2 and busy.stopped
    first, second = seen.environments
    assert first is not second and first.seed == second.seed and first.row == {"prompt": "Go."}
    assert busy.completion.environment is None


def test_a_missing_reward_is_no_zero_beside_episodes_that_began_differently(speaking):
    numbers = count()

    class Dealer:
        def reset(self):
            self.card = next(numbers)
            return f" {self.card}"

        def get_reward(self):
            return -5 if self.card else None

    reward = WeightedReward([FunctionReward(lambda completions: [1] * len(completions), ())])
    episodes = play(speaking(TEXT, ["."]), samples=2, environment_factory=Dealer, reward=reward, concurrent_calls=1)
    assert [each.score.total for each in episodes] == pytest.approx([math.nan, -4], nan_ok=True)


def test_calls_run_side_by_side(speaking):
    plain, together = threading.Barrier(3), asyncio.Barrier(6)

    def meet() -> int:
        """Waits for the other episodes."""
        return plain.wait()

    async def gather() -> int:
        """Waits for all other calls."""
        return await together.wait()

    sampler = speaking(TEXT, [call(TEXT, "meet"), call(TEXT, "gather") * 2, "."])
    episodes = play(sampler, samples=3, tools=[meet, gather], timeout=20)
    assert sorted(int(text) for each in episodes for text in results(each)) == [0, 0, 1, 1, 2, 2, 3, 4, 5]


def test_results_do_not_depend_on_how_long_calls_take(model):
    sampler = Sampler(Policy.load(model(stops=list(range(10)), **tiny.WIDE), tiny.compute(precision="bf16")))

    def episodes(delay):
        class Slow:
            def reset(self):
                pass

            def step(self, text):
                time.sleep(delay(len(text)))
                return "!" * (len(text) % 5), 0, False, False, {}

        return play(sampler, samples=8, environment_factory=Slow, max_turns=3, max_new_tokens=40)

    for quick, slow in zip(episodes(lambda _: 0), episodes(lambda size: size % 3 / 20), strict=True):
        assert quick.transcript == slow.transcript and torch.equal(quick.logprobs, slow.logprobs)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tools": [lambda x: x]}, "needs type hints and a docstring"),
        ({"tools": [attempt, attempt]}, "two tools are named attempt"),
        ({"environment_factory": dict}, "needs a method reset"),
        ({"environment_factory": lambda: 1 / 0}, "raised ZeroDivisionError"),
    ],
)
def test_what_cannot_work_is_refused_at_once(given, cause):
    with pytest.raises(UserError, match=cause):
        interaction(**given)
