"""One call that scores texts from Python."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rlhf.data.examples import Content, Prompt
from rlhf.data.messages import MessageReader
from rlhf.data.turns import as_reply
from rlhf.errors import UserError
from rlhf.models import Compute, in_memory
from rlhf.rewards.completion import Completion
from rlhf.rewards.total import WeightedReward
from rlhf.runtime.console import Terminal


def score_texts(
    reward: str | os.PathLike[str] | Callable[..., Any],
    completions: Iterable[Content],
    prompts: str | Iterable[Content] | None = None,
    *,
    label: str | None = None,
    columns: Mapping[str, Iterable[Any]] | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
) -> list[float]:
    """The reward of each completion, as training would compute it, or NaN where there is none.

    `reward` is anything that `--reward` takes or a loaded model, and `label` a classifier's label. A completion or a
    prompt is a string or a list of messages. `prompts` has one for each completion, or is one string for all. Without
    prompts, the last message of a conversation is scored as the reply to those before it. `columns` has a value for
    each completion under each name, for functions and rubrics. `device` is a GPU by default, if there is one.
    """
    rows = _completions(completions, prompts, columns or {})
    if not rows:
        return []
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    compute = Compute(device, trust_remote_code=trust_remote_code, say=Terminal().say)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if hasattr(reward, "save_pretrained"):
            in_memory.write(reward, None, reward := Path(scratch, "model"))
        spec = reward if callable(reward) else os.fspath(reward)
        loaded = WeightedReward.load([spec], compute, labels=[label] if label else (), columns=[*(columns or ())])
    if loaded.compares and len({id(each.prompt) for each in rows}) == len(rows):
        raise UserError(f"the judge {loaded.names[0]} compares completions, so it needs two or more for each prompt")
    scores = [score.total for score in loaded(rows)]
    if loaded.shortened:
        compute.say(f"{loaded.shortened} texts were beyond the scoring model's context, and were shortened")
    if loaded.ungraded:
        compute.say(f"the judge gave no grade in {loaded.ungraded} cases")
    return scores


def _completions(
    completions: Iterable[Content], prompts: str | Iterable[Content] | None, columns: Mapping[str, Iterable[Any]]
) -> list[Completion]:
    """Those with equal prompts and columns share one `Prompt`, which makes them a group."""
    replies = _contents("completions", completions)
    if prompts is None:
        openings = ["" if isinstance(each, str) else each[:-1] or "" for each in replies]
        replies = [each if isinstance(each, str) else each[-1:] for each in replies]
    else:
        openings = _contents("prompts", [prompts] * len(replies) if isinstance(prompts, str) else prompts)
    values = {name: list(each) for name, each in columns.items()}
    for name, each in [("prompts", openings), *values.items()]:
        if len(each) != len(replies):
            raise UserError(f"there are {len(replies)} completions, and {len(each)} values of {name}")
    groups: dict[str, Prompt] = {}
    rows = []
    for at, (opening, reply) in enumerate(zip(openings, replies, strict=True)):
        if not isinstance(reply, str) and not any(turn["role"] == "assistant" for turn in reply):
            raise UserError(f"completions[{at}] does not end with a message from the assistant")
        row = {name: each[at] for name, each in values.items()}
        rows.append(Completion(groups.setdefault(repr((opening, row)), Prompt(opening, row)), as_reply(reply)))
    return rows


def _contents(name: str, given: Iterable[Any]) -> list[Content]:
    if isinstance(given, str | Mapping):
        raise UserError(f"{name} must be a list of strings or of conversations")
    contents: list[Content] = []
    for at, each in enumerate(given):
        if not isinstance(each, str | list):
            raise UserError(f"{name}[{at}] must be a string or a list of messages, not {each!r:.60}")
        try:
            contents.append(each if isinstance(each, str) else MessageReader().content(each))
        except ValueError as error:
            raise UserError(f"{name}[{at}]: {error}") from None
    return contents
