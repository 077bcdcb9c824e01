"""The one rollout: sample, then score."""

from collections.abc import Sequence

from rlhf.data.examples import EncodedPrompt, Transcript
from rlhf.generation import Sampler
from rlhf.rewards.completion import Completion
from rlhf.rollout.episode import Episode
from rlhf.rollout.task import Task
from rlhf.rollout.turns import play
from rlhf.runtime.stopwatch import Stopwatch


def rollout(
    sampler: Sampler,
    task: Task,
    prompts: Sequence[EncodedPrompt],
    seeds: Sequence[Sequence[int]],
    samples: int,
    stopwatch: Stopwatch | None = None,
    *,
    environment_seeds: Sequence[Sequence[int]] | None = None,
) -> list[list[Episode]]:
    """A group of `samples` episodes for each prompt, drawn with that prompt's seed.

    Its environment is reset with that seed too, unless there are `environment_seeds`.
    """
    stopwatch = stopwatch or Stopwatch()
    if task.interaction:
        episodes = play(sampler, task, task.interaction, prompts, seeds, environment_seeds or seeds, samples, stopwatch)
    else:
        rows = [prompt for prompt in prompts for _ in range(samples)]
        episodes = _replies(sampler, task, rows, [(*seed, n) for seed in seeds for n in range(samples)], stopwatch)
    return [episodes[start : start + samples] for start in range(0, len(episodes), samples)]


def _replies(
    sampler: Sampler, task: Task, rows: Sequence[EncodedPrompt], seeds: Sequence[Sequence[int]], stopwatch: Stopwatch
) -> list[Episode]:
    """Episodes of one turn, whose prompts are encoded already, and which need no threads."""
    renderer = sampler.policy.renderer
    with stopwatch.timing("sample"):
        outputs = sampler.sample(
            [row.ids for row in rows],
            seeds,
            max_new_tokens=task.max_new_tokens,
            temperature=task.temperature,
            greedy=task.greedy,
            stop=task.stop,
        )
        completions = []
        for row, output in zip(rows, outputs, strict=True):
            reasoning = renderer.reply_message(output.ids, row.ids).get("reasoning_content", "")
            completions.append(Completion(row.prompt, renderer.reply_text(output.ids), output.ids, reasoning))
    with stopwatch.timing("score"):
        scores = task.scores(completions)
    return [
        Episode(completion, Transcript.of(row.ids, output.ids), output.logprobs, output.states, output.stopped, score)
        for row, output, completion, score in zip(rows, outputs, completions, scores, strict=True)
    ]
