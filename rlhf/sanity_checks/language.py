"""The real sampler, loops and losses have to bring the enumerable model to its closed-form optimum."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from rlhf.algorithms import PRESETS, Algorithm
from rlhf.data import Comparison, EncodedComparison, Pair, Transcript
from rlhf.distributed.cluster import Cluster
from rlhf.rewards.function import FunctionReward
from rlhf.rewards.total import WeightedReward
from rlhf.rollout import Task
from rlhf.sanity_checks.enumerable import HORIZON, KL_COEF, PROMPTS, REPLIES, EnumerableTask, reward, votes
from rlhf.sanity_checks.outcome import Outcome
from rlhf.sanity_checks.tiny import Training
from rlhf.train.offline import PairwiseLoss, implicit_rewards
from rlhf.train.online import OnlineLoop
from rlhf.train.supervised import SupervisedLoop
from rlhf.train.update import ParameterGroup, Updater, linear_decay

TOLERANCE = 0.02  # nats

# Dividing a group's rewards by their deviation, and not its KL, would move the optimum.
ALGORITHMS = {"ppo": PRESETS["ppo"], "rloo": PRESETS["rloo"], "grpo": replace(PRESETS["grpo"], advantage_scale="none")}

_STEPS, _SAMPLES, _LEARNING_RATE = 200, 64, 2e-3


def online_loop(task: EnumerableTask, algorithm: Algorithm, seed: int) -> OnlineLoop[Transcript]:
    replies = Task(WeightedReward([FunctionReward(reward, ())]), HORIZON)
    training = Training(algorithm, _STEPS, len(PROMPTS), _SAMPLES, _LEARNING_RATE, KL_COEF)
    return task.online_loop(replies, PROMPTS, training, seed)


def dpo_loop(task: EnumerableTask) -> SupervisedLoop[EncodedComparison]:
    """Every reply meets every other, and wins as often as Bradley-Terry says."""
    items = []
    for prompt in PROMPTS:
        sides = permutations(range(len(REPLIES)), 2)
        pairs = tuple(Pair(won, lost) for won, lost in sides for _ in range(votes(prompt.ids, REPLIES[won])))
        start = len(prompt.ids)
        transcripts = tuple(Transcript(prompt.ids + reply, ((start, start + len(reply)),)) for reply in REPLIES)
        items.append(EncodedComparison(Comparison(prompt.prompt, tuple(map(str, REPLIES)), pairs), transcripts))
    objective = PairwiseLoss(implicit_rewards(task.policy, task.reference, KL_COEF), task.policy.backbone, Cluster())
    updater = Updater(
        [ParameterGroup("model", task.policy.weights.trainable, 3 * _LEARNING_RATE)], schedule=linear_decay(_STEPS)
    )
    return SupervisedLoop(objective, items, sum(map(objective.size, items)), updater)


def reaches_optimum(name: str, seed: int) -> Outcome:
    task = EnumerableTask(seed)
    start = task.distance_to_optimum()
    loop = dpo_loop(task) if name == "dpo" else online_loop(task, ALGORITHMS[name], seed)
    for _ in range(_STEPS):
        loop.step()
    title = f"Tiny LM, {name.replace('grpo', 'unscaled grpo')}: KL to optimum (from {start:.2f})"
    return Outcome.at_most(title, task.distance_to_optimum(), TOLERANCE, " nats")


def optima(seed: int) -> Iterator[Outcome]:
    return (reaches_optimum(name, seed) for name in (*ALGORITHMS, "dpo"))
