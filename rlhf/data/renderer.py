"""The one place where examples become token ids, within a limit on length."""

import datetime
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

from rlhf.data.dialogue import Dialogue
from rlhf.data.examples import (
    Comparison,
    Content,
    Demonstration,
    Encoded,
    EncodedComparison,
    EncodedPrompt,
    Ids,
    Message,
    Prompt,
    Transcript,
    Unusable,
)
from rlhf.data.formats import Format, TextFormat
from rlhf.data.limits import TOO_LONG, Sides, TooLong, as_kept, fit, fit_answers, usable_pairs
from rlhf.data.template import Template
from rlhf.data.text_pairs import PairFormat, TokenTypes
from rlhf.data.turns import (
    as_turns,
    is_blank,
    reply_positions,
    shared_opening,
    shorten,
    shortenings,
    text_of,
    without_first_characters,
)
from rlhf.errors import UserError

S = TypeVar("S")
T = TypeVar("T")
_CHARACTERS_PER_TOKEN = 4
_BULK = 256  # comparisons tokenized in one call
Purpose = Literal["policy", "reward"]
Scoring = Literal["text", "text_eos", "pair"]


class Renderer:
    """Turns text into one model's ids and back.

    `format` says what a string prompt is: a user's turn ("chat"), text to continue ("raw"), or the
    first if the tokenizer has a chat template ("auto"). `stop_ids` are those that the model declares.
    `chat_template` is a .jinja file or a model to borrow from, and may add tokens to the tokenizer.
    `chat_template_kwargs` reach the template, over those that the model was saved with and under a row's own.
    A template that prints the date prints `date`, by default the day on which the renderer is made.
    `scoring` says how a reward model reads prompt and reply: as one text, the same with an EOS if it is raw, or as two.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        format: Format = "auto",
        stop_ids: Iterable[int] = (),
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
        scoring: Scoring = "text",
    ) -> None:
        date = date or datetime.date.today()
        ending = (tokenizer.eos_token or "") if scoring == "text_eos" else ""
        self._text = TextFormat(tokenizer, format, stop_ids, chat_template, chat_template_kwargs or {}, date, ending)
        self._pairs = PairFormat(self._text.tokens, self._text.control) if scoring == "pair" else None
        self._scorer: Any = self._pairs or self._text
        self.tokenizer, self.scoring = tokenizer, scoring
        self.stop_ids: frozenset[int] = self._text.stop_ids
        self.is_chat: bool = self._text.strings_are_turns
        self.fresh_ids: Ids = self._text.fresh_ids
        """The template's control tokens, if the model has probably never learned them."""

    def encode_prompts(self, prompts: Sequence[Prompt], max_tokens: int) -> Encoded[EncodedPrompt]:
        def encode(prompt: Prompt) -> tuple[list[EncodedPrompt], bool]:
            if is_blank(prompt.content):
                raise Unusable("empty prompt")
            kept, ids = fit(prompt.content, lambda content: self._text.prompt(content)[1], len, max_tokens)
            if not ids:
                raise Unusable("empty prompt")
            return [EncodedPrompt(as_kept(prompt, kept), ids)], kept is not prompt.content

        return _encode_each(prompts, encode)

    def encode_demonstrations(self, demos: Sequence[Demonstration], max_tokens: int) -> Encoded[Transcript]:
        """Each reply follows exactly the ids that would prompt it, so a row can give several transcripts."""

        def encode(demo: Demonstration) -> tuple[list[Transcript], bool]:
            if demo.prompt.content:
                transcripts, shortened = self._transcripts(demo.prompt.content, demo.reply, max_tokens)
            else:
                ids = self._text.tokens.opened(self._text.reply("", demo.reply, None))
                if len(ids[:max_tokens]) < 2:
                    raise Unusable("no reply")
                transcripts = [Transcript(ids[:max_tokens], ((1, min(len(ids), max_tokens)),))]
                shortened = len(ids) > max_tokens
            return [Transcript(each.ids, each.spans, demo) for each in transcripts], shortened

        return _encode_each(demos, encode)

    def encode_comparisons(
        self, comparisons: Sequence[Comparison], max_tokens: int, *, purpose: Purpose
    ) -> Encoded[EncodedComparison]:
        """All answers to a prompt keep the same history. `dropped` and `shortened` count pairs."""
        items, shortened = [], 0
        dropped: Counter[str] = Counter()
        encoders = (
            [self._policy_sides] * len(comparisons) if purpose == "policy" else self._reward_encoders(comparisons)
        )
        for comparison, sides in zip(comparisons, encoders, strict=True):
            try:
                kept, encoded = fit_answers(comparison, sides, max_tokens)
            except Unusable as reason:
                dropped[str(reason)] += len(comparison.pairs)
                continue
            if item := usable_pairs(comparison, kept, encoded, dropped):
                items.append(item)
                shortened += len(item.comparison.pairs) * (kept is not comparison.prompt.content)
        return Encoded(items, dict(dropped), shortened)

    def scoring_ids(self, prompts: Sequence[Content], replies: Sequence[Content], max_tokens: int) -> Encoded[Ids]:
        """What a reward model reads. Nothing is dropped, and the end of the reply is always kept."""
        try:
            rows = [self._scored(*row, max_tokens) for row in zip(prompts, replies, strict=True)]
        except Unusable as reason:
            raise UserError(f"The reward model cannot read a conversation, {reason}") from None
        return Encoded([ids for ids, _ in rows], {}, sum(shortened for _, shortened in rows))

    @cached_property
    def token_types(self) -> Callable[[Ids], Ids]:
        """From the ids that an encoder reads to their `token_type_ids`."""
        return TokenTypes(self._text.tokens, self._pairs.separator if self._pairs else ())

    def dialogue(self, prompt: Content) -> Dialogue:
        """For an episode of several turns that begins with `prompt`."""
        return Dialogue(self._text, prompt)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids that follow other text, special tokens included."""
        return self._text.tokens.decode(list(map(int, ids)))

    def reply_text(self, ids: Sequence[int]) -> str:
        """The text of sampled ids up to the stop token, with the space that joins it to a raw prompt.

        Reasoning between `<think>` tags is part of it. Reasoning in a channel of its own is not.
        """
        return self._text.responses.text(ids)

    def reply_message(self, ids: Sequence[int], prompt_ids: Sequence[int]) -> Message:
        """The same as a message, with any reasoning apart in `reasoning_content`. The prompt may have opened it."""
        return self._text.responses.message(ids, prompt_ids)

    def save(self, folder: str | Path) -> None:
        """Write the tokenizer with its template and format, from which an equal renderer is made."""
        self._text.save(Path(folder))

    def _transcripts(
        self, prompt: Content, reply: Content, max_tokens: float, shared: Template | None = None
    ) -> tuple[list[Transcript], bool]:
        chat = self._text.is_chat(prompt, reply)
        turns = as_turns(reply, "assistant")
        targets = [i for i in reply_positions(turns) if turns[i].get("weight") != 0 and not is_blank([turns[i]])]
        transcripts: list[Transcript] = []
        shortened = False
        for index in targets:

            def encode(context: Content, turn: Content = turns[index : index + 1]) -> Transcript:
                template = (shared or self._text.template_for(prompt, [turn])) if chat else None
                text, ids = self._text.prompt(context, template)
                return Transcript.of(ids or self._text.start, self._text.reply(text, turn, template))

            context = as_turns(prompt, "user") + turns[:index] if chat else prompt
            try:
                kept, new = fit(context, encode, lambda transcript: len(transcript.ids), max_tokens)
            except TooLong:
                shortened = True
                continue
            shortened |= kept is not context
            if transcripts and _extends(new, transcripts[-1]):
                new = Transcript(new.ids, transcripts.pop().spans + new.spans)
            transcripts.append(new)
        if not transcripts:
            raise Unusable(TOO_LONG if targets else "no reply")
        return transcripts, shortened

    def _policy_sides(self, prompt: Content, answers: Sequence[Content]) -> list[Transcript | str]:
        template = self._text.template_for(prompt, answers) if self._text.is_chat(prompt) else None
        if prompt:
            text, ids = self._text.prompt(prompt, template)
        else:
            text = shared_opening(answers)
            ids = self._text.tokens.opened(self._text.tokens.encode([text])[0])
            answers = [text_of(answer)[len(text) :] for answer in answers]

        def side(answer: Content) -> Transcript | str:
            try:
                if isinstance(answer, str):
                    return Transcript.of(ids or self._text.start, self._text.reply(text, answer, template))
                transcripts, _ = self._transcripts(prompt, answer, float("inf"), template)
            except Unusable as reason:
                return str(reason)
            return transcripts[0] if len(transcripts) == 1 else "the template rewrites turns of the answer"

        return [side(answer) for answer in answers]

    def _reward_encoders(self, comparisons: Sequence[Comparison]) -> Iterator[Sides]:
        """For each comparison, an encoder that already holds its ids at full length. Those are made in bulk."""
        for start in range(0, len(comparisons), _BULK):
            bulk, texts = comparisons[start : start + _BULK], []
            for comparison in bulk:
                try:
                    texts.append(self._scorer.scored_texts(comparison.prompt.content, comparison.answers))
                except Unusable:  # it comes up again in its turn, and is counted then
                    texts.append([])
            ids = iter(self._scorer.scored_ids([text for group in texts for text in group]))
            for comparison, group in zip(bulk, texts, strict=True):
                yield partial(self._reward_sides, comparison.prompt.content, list(islice(ids, len(group))))

    def _reward_sides(
        self, whole: Content, whole_rows: list[Ids], prompt: Content, answers: Sequence[Content]
    ) -> list[Transcript | str]:
        """Spans only measure the answers here, so an estimate of their start saves encoding the prompt."""
        rows = (prompt is whole and whole_rows) or self._scorer.scored_ids(self._scorer.scored_texts(prompt, answers))
        start = min(map(len, rows)) - min(len(text_of(answer)) for answer in answers) // _CHARACTERS_PER_TOKEN
        return [Transcript(ids, ((max(1, min(start, len(ids) - 1)), len(ids)),)) for ids in rows]

    def _scored(self, prompt: Content, reply: Content, max_tokens: int) -> tuple[Ids, bool]:
        def encode(content: Content) -> Ids:
            return self._scorer.scored_ids(self._scorer.scored_texts(content, [reply]))[0]

        try:
            kept, ids = fit(prompt, encode, len, max_tokens)
            return ids, kept is not prompt
        except TooLong:
            kept = shorten(prompt, shortenings(prompt)[-1])
        if self._text.is_chat(kept, reply):  # cut the text and not the ids, so the render stays valid
            turns = as_turns(kept, "user")
            cuts = range(len(text_of(turns)))
            cut = bisect_left(cuts, True, key=lambda n: len(encode(without_first_characters(turns, n))) <= max_tokens)
            kept = without_first_characters(turns, cut)
        ids = encode(kept)
        if len(ids) > max_tokens:
            opening = self._text.tokens.opening[: max_tokens - 1]
            ids = opening + ids[len(opening) - max_tokens :]
        return ids, True


def _encode_each(examples: Sequence[S], encode: Callable[[S], tuple[list[T], bool]]) -> Encoded[T]:
    items: list[T] = []
    dropped: Counter[str] = Counter()
    shortened = 0
    for example in examples:
        try:
            encoded, was_shortened = encode(example)
        except Unusable as reason:
            dropped[str(reason)] += 1
        else:
            items += encoded
            shortened += was_shortened
    return Encoded(items, dict(dropped), shortened)


def _extends(new: Transcript, old: Transcript) -> bool:
    return len(old.ids) <= new.spans[0][0] and new.ids[: len(old.ids)] == old.ids
