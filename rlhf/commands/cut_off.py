"""Completions that `rlhf pairs` marked as cut off. They never stopped, so no stop token is trained."""

from collections.abc import Sequence
from dataclasses import replace

from rlhf import data
from rlhf.data.examples import Preference


def cut_column(side: str) -> str:
    return f"{side}_cut"


def open_comparisons(items: Sequence[data.EncodedComparison], source: data.Data) -> list[data.EncodedComparison]:
    cut = {
        _key(pair.prompt, getattr(pair, side))
        for pair in source.examples
        for side in ("chosen", "rejected")
        if isinstance(pair, Preference) and _is_cut(pair.prompt, side)
    }

    def opened(item: data.EncodedComparison) -> data.EncodedComparison:
        keys = (_key(item.comparison.prompt, answer) for answer in item.comparison.answers)
        sides = zip(keys, item.transcripts, strict=True)
        return replace(item, transcripts=tuple(_without_stop(each) if key in cut else each for key, each in sides))

    return [*map(opened, items)] if cut else list(items)


def open_demonstrations(items: Sequence[data.Transcript]) -> list[data.Transcript]:
    """Of pairs, the chosen replies are the demonstrations."""
    return [_without_stop(each) if each.origin and _is_cut(each.origin.prompt, "chosen") else each for each in items]


def _is_cut(prompt: data.Prompt, side: str) -> bool:
    return str(prompt.columns.get(cut_column(side))).lower() == "true"


def _key(prompt: data.Prompt, reply: data.Content) -> tuple[str, str]:
    return data.text_of(prompt.origin or prompt.content), data.text_of(reply)


def _without_stop(transcript: data.Transcript) -> data.Transcript:
    *earlier, (start, end) = transcript.spans
    if end - start < 2:
        return transcript
    return replace(transcript, ids=transcript.ids[: end - 1], spans=(*earlier, (start, end - 1)))
