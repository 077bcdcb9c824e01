"""What training would see of a data set, as JSON or for the terminal."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice, pairwise
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from rlhf.data.dataset import Data, to_record
from rlhf.data.examples import Comparison, Encoded, Example, Preference, Transcript
from rlhf.data.renderer import Renderer
from rlhf.data.turns import text_of
from rlhf.printable import printable

_EXAMPLES = 3
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Piece:
    """A stretch of what the model reads, and whether it is trained to produce it."""

    text: str
    trained: bool


@dataclass(frozen=True)
class Inspection:
    """`kept`, `dropped` and `shortened` count pairs for preferences, and rows otherwise."""

    source: str
    kind: str
    layout: str
    columns: tuple[str, ...]
    passed_on: tuple[str, ...]
    """The columns that only reward functions can read."""
    unused: tuple[str, ...]
    rows: int
    kept: int
    dropped: dict[str, int]
    shortened: int
    length_unit: str
    lengths: dict[str, int]
    longer_wins: float | None
    """The share of pairs whose chosen answer is the longer, equal lengths counting as half."""
    examples: list[dict[str, Any]]
    best: dict[str, int] | None = None
    """Of rated answers, how many SFT keeps, and how many it leaves out for each reason."""
    rendered: dict[str, list[Piece]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        # Other columns may hold dates, bytes or NaN, which JSON lacks.
        return json.loads(json.dumps(asdict(self), default=str), parse_constant=lambda _: None)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        for name, value in self._facts():
            table.add_row(name, _plain(value))
        yield table
        for name, pieces in self.rendered.items():
            note = ", trained tokens in ⟦ ⟧" if any(piece.trained for piece in pieces) else ""
            yield Text(f"\nFirst {name} as the model sees it{note}", style="bold")
            yield Text().join(_plain(f"⟦{p.text}⟧", "green") if p.trained else _plain(p.text) for p in pieces)
        if self.examples and not self.rendered:
            yield Text("\nFirst example (give a model to see its tokens)", style="bold")
            yield _plain(json.dumps(self.examples[0], indent=2, ensure_ascii=False, default=str))

    def _facts(self) -> Iterator[tuple[str, str]]:
        unit = "Pairs" if self.kind == "preferences" else "Rows"
        yield "Data", self.source
        yield "Layout", f"{self.kind}: {self.layout}"
        yield "Columns", ", ".join(self.columns)
        if self.passed_on:
            yield "Only for rewards", ", ".join(self.passed_on)
        if self.unused:
            yield "Unused", ", ".join(self.unused)
        yield "Rows read", f"{self.rows:,}"
        yield f"{unit} kept", f"{self.kept:,}" + (f", {self.shortened:,} shortened" if self.shortened else "")
        for reason, count in self.dropped.items():
            yield "Dropped", f"{count:,}: {reason}"
        if self.best:
            yield "Answers in SFT", ", ".join(f"{count:,} {fate}" for fate, count in self.best.items())
        if self.lengths:
            yield self.length_unit.capitalize(), ", ".join(f"{k} {n:,}" for k, n in self.lengths.items())
        if self.longer_wins is not None:
            yield "Longer wins", f"{self.longer_wins:.0%} of pairs"


@dataclass(frozen=True)
class _View:
    """What differs between the kinds of data, with or without a model."""

    examples: Sequence[Example]
    lengths: list[int]
    encoded: Encoded[Any] = field(default_factory=lambda: Encoded([], {}, 0))
    shown: dict[str, Transcript] = field(default_factory=dict)
    longer_wins: float | None = None


def inspect(data: Data, renderer: Renderer | None, max_tokens: int) -> Inspection:
    """Without a renderer, lengths are in characters and nothing is dropped for its length."""
    views = {"preferences": _preferences, "demonstrations": _demonstrations, "prompts": _prompts}
    view = views[data.kind](data, renderer, max_tokens)
    lengths = sorted(view.lengths)
    return Inspection(
        source=data.source,
        kind=data.kind,
        layout=data.layout,
        columns=data.columns,
        passed_on=data.passed_on,
        unused=data.unused,
        best={"kept": len(data.best.examples), **data.best.dropped} if data.best and not data.best.doubt else None,
        rows=data.rows,
        kept=len(data.examples) - sum(view.encoded.dropped.values()),
        dropped=dict(Counter(data.dropped) + Counter(view.encoded.dropped)),
        shortened=view.encoded.shortened,
        length_unit="tokens" if renderer else "characters",
        lengths={k: lengths[round(p / 100 * (len(lengths) - 1))] for k, p in _PERCENTILES.items() if lengths},
        longer_wins=view.longer_wins,
        examples=[to_record(example) for example in view.examples[:_EXAMPLES]],
        rendered={name: _pieces(transcript, renderer) for name, transcript in view.shown.items() if renderer},
    )


def _prompts(data: Data, renderer: Renderer | None, max_tokens: int) -> _View:
    prompts = data.prompts()
    if renderer is None:
        return _View(prompts, [len(text_of(prompt.content)) for prompt in prompts])
    encoded = renderer.encode_prompts(prompts, max_tokens)
    shown = {"prompt": Transcript(encoded.items[0].ids, ())} if encoded.items else {}
    return _View([item.prompt for item in encoded.items], [len(i.ids) for i in encoded.items], encoded, shown)


def _demonstrations(data: Data, renderer: Renderer | None, max_tokens: int) -> _View:
    demos = data.demonstrations()
    if renderer is None:
        return _View(demos, [len(text_of(demo.prompt.content)) + len(text_of(demo.reply)) for demo in demos])
    encoded = renderer.encode_demonstrations(demos, max_tokens)
    kept = {id(item.origin): item.origin for item in encoded.items if item.origin}
    shown = {"demonstration": encoded.items[0]} if encoded.items else {}
    return _View(list(kept.values()), [len(item.ids) for item in encoded.items], encoded, shown)


def _preferences(data: Data, renderer: Renderer | None, max_tokens: int) -> _View:
    comparisons = data.comparisons()
    if renderer is None:
        sizes = [[len(text_of(c.prompt.content)) + len(text_of(a)) for a in c.answers] for c in comparisons]
        return _View(data.examples, [n for row in sizes for n in row], longer_wins=_longer_wins(comparisons, sizes))
    # An encoder has no end-of-text token, and can only be a reward model.
    can_reply = renderer.tokenizer.eos_token_id is not None
    encoded = renderer.encode_comparisons(comparisons, max_tokens, purpose="policy" if can_reply else "reward")
    kept = [item.comparison for item in encoded.items]
    sizes = [[len(transcript.ids) for transcript in item.transcripts] for item in encoded.items]
    pairs = (Preference(c.prompt, c.answers[p.chosen], c.answers[p.rejected], p.margin) for c in kept for p in c.pairs)
    shown = {}
    if kept:
        sides, first = encoded.items[0].transcripts, kept[0].pairs[0]
        shown = {"chosen answer": sides[first.chosen], "rejected answer": sides[first.rejected]}
    lengths = [n for row in sizes for n in row]
    return _View(list(islice(pairs, _EXAMPLES)), lengths, encoded, shown, _longer_wins(kept, sizes))


def _longer_wins(comparisons: list[Comparison], sizes: list[list[int]]) -> float | None:
    gaps = [
        row[pair.chosen] - row[pair.rejected]
        for comparison, row in zip(comparisons, sizes, strict=True)
        for pair in comparison.pairs
    ]
    return sum((gap > 0) + (gap == 0) / 2 for gap in gaps) / len(gaps) if gaps else None


def _pieces(transcript: Transcript, renderer: Renderer) -> list[Piece]:
    edges = [0, *(edge for span in transcript.spans for edge in span), len(transcript.ids)]
    # Decoding prefixes keeps the spaces that a tokenizer strips from the start of a piece.
    texts = [renderer.tokenizer.decode(list(transcript.ids[:e]), clean_up_tokenization_spaces=False) for e in edges]
    pieces = (Piece(end[len(start) :], bool(n % 2)) for n, (start, end) in enumerate(pairwise(texts)))
    return [piece for piece in pieces if piece.text]


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)
