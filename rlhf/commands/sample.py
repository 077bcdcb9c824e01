"""`rlhf sample`: completions for a file of prompts, with their scores."""

from itertools import islice
from typing import Any

from rlhf.commands.examples import at_most, encode_prompts
from rlhf.commands.models import load_frozen
from rlhf.commands.rewards import report_shortened
from rlhf.commands.tasks import load_task, roll_out
from rlhf.config.schema import SampleSettings
from rlhf.evaluation import summarise
from rlhf.generation import Sampler
from rlhf.runs.result import Summary
from rlhf.runs.run import Run
from rlhf.runtime.signals import held
from rlhf.runtime.storage import read_lines

_LOG = "completions.jsonl"
_COMPLETIONS_A_ROUND = 256  # for each process; a stop loses the round that is under way
_COMPLETIONS_A_ROUND_ON_A_GPU = 4096


def sample(run: Run[SampleSettings]) -> Summary:
    count, task = run.settings.samples_per_prompt, load_task(run)
    policy = load_frozen(run, run.settings.model)
    prompts = at_most(run, encode_prompts(run, policy, run.data.passed_on))
    sampler = Sampler(policy)

    done = _resume(run)
    size = -(-(_COMPLETIONS_A_ROUND_ON_A_GPU if run.compute.on_gpu else _COMPLETIONS_A_ROUND) // count)
    for span in run.rounds("sample", range(done, len(prompts)), size):
        records = [episode.record() for group in roll_out(run, sampler, task, prompts, span) for episode in group]
        if not task.reward:
            records = [{name: value for name, value in each.items() if name != "reward"} for each in records]
        with held():
            run.log(_LOG, records)

    report_shortened(run, task.reward)
    summary = run.on_main(lambda: summarise(_groups(run)))
    run.terminal.show(summary)
    return summary.to_json()


def _resume(run: Run[SampleSettings]) -> int:
    """Begins the run, and returns how many prompts already have all their completions."""
    count, path = run.settings.samples_per_prompt, run.out / _LOG

    def whole_groups() -> tuple[int, int]:
        if not (run.folder.record.running and path.exists()):
            return 0, 0
        if run.code_has_changed:
            run.say("the reward's code has changed, so all prompts are sampled again")
            return 0, 0
        with path.open("rb") as file:
            sizes = [len(line) for line in file if line.endswith(b"\n")]
        return len(sizes) // count, sum(sizes[: len(sizes) // count * count])

    done, size = run.on_main(whole_groups)
    if done:
        run.say(f"resuming after {done} prompts")
    run.on_main(lambda: run.folder.replace_result({_LOG: size}))
    run.begin()
    return done


def _groups(run: Run[SampleSettings]) -> list[list[dict[str, Any]]]:
    """Each prompt's records, without the texts, which may not fit in memory."""
    records = (
        {name: type(value)() if isinstance(value, str | list | dict) else value for name, value in record.items()}
        for record in read_lines(run.out / _LOG)
    )
    return [*iter(lambda: [*islice(records, run.settings.samples_per_prompt)], [])]
