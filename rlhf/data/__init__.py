"""Users' files become typed examples, and examples become token ids."""

from rlhf.data.dataset import Data, load
from rlhf.data.examples import (
    Comparison,
    Content,
    Demonstration,
    Encoded,
    EncodedComparison,
    EncodedPrompt,
    Ids,
    Message,
    Pair,
    Prompt,
    Transcript,
)
from rlhf.data.in_memory import InMemory, as_sources
from rlhf.data.inspection import Inspection, inspect
from rlhf.data.renderer import Renderer
from rlhf.data.splits import is_held_out, prompt_hash, split
from rlhf.data.turns import text_of

__all__ = [
    "Comparison",
    "Content",
    "Data",
    "Demonstration",
    "Encoded",
    "EncodedComparison",
    "EncodedPrompt",
    "Ids",
    "InMemory",
    "Inspection",
    "Message",
    "Pair",
    "Prompt",
    "Renderer",
    "Transcript",
    "as_sources",
    "inspect",
    "is_held_out",
    "load",
    "prompt_hash",
    "split",
    "text_of",
]
