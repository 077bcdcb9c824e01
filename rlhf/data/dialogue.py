"""The text side of an episode of several turns: sampled ids to messages, and observations to the ids to append."""

import re
from typing import Any

from rlhf.data.examples import Content, Ids, Message, Unusable
from rlhf.data.formats import TextFormat
from rlhf.data.responses import MalformedCall
from rlhf.data.turns import CONVERSATION_KEYS, as_turns

_MARK = "probe-turn"


class Dialogue:
    """`ids` are those of `prompt`. All that follows is appended to them, so no template can rewrite an earlier turn.

    Raw text has no turns: an observation goes right after what was sampled. Raises Unusable if the template refuses.
    """

    def __init__(self, text: TextFormat, prompt: Content) -> None:
        self._text, self.prompt = text, prompt
        self._template = text.template_for(prompt) if text.is_chat(prompt) else None
        self.ids: Ids = text.prompt(prompt, self._template)[1] or text.start
        first = as_turns(prompt, "user")[0]
        settings = {key: first[key] for key in CONVERSATION_KEYS if key in first}
        self._question: Message = {"role": "user", "content": "?", **settings}
        self._stop = re.compile("|".join(re.escape(text.tokens.spell([stop])) for stop in text.stop_ids) or "(?!)")

    def message(self, ids: Ids, *, calls: bool) -> Message:
        """A sampled turn, with `tool_calls` if it made any and `calls` are looked for. Raises MalformedCall."""
        responses, template = self._text.responses, self._template
        if template and calls and (message := responses.with_calls(ids, template, self._question.get("tools"))):
            return message
        return responses.message(ids, self.ids)

    def observation(self, turn: Ids, messages: list[Message]) -> Ids:
        """The ids that follow the sampled `turn`: the rest of its ending, `messages`, and the next cue."""
        tokens, messages = self._text.tokens, list(map(self._text.control.as_text, messages))
        if self._template is None:
            return tokens.continuation("\n", "".join(each["content"] for each in messages))
        stand_in: Message = {"role": "assistant", "content": _MARK}
        if has_calls := messages[0]["role"] == "tool":  # some templates take a result's header from the call
            stand_in = _call(messages[0]["name"], _MARK)
        after = self._template.render([self._question, stand_in, *messages], cue=True).partition(_MARK)[2]
        stop = self._stop.search(after)
        if stop and (has_calls or not after[: stop.start()].strip()):
            after = after[stop.end() if turn[-1] in self._text.stop_ids else stop.start() :]
        return tokens.continuation(tokens.spell(turn[-1:]) if turn[-1] in tokens.added else "\n", after)

    def check_calls(self) -> None:
        """Raises Unusable unless a call, as fine-tuning would teach it, is read back, and its result is shown."""
        call = _call("probe", "probe-call")
        ids = self._text.reply("\n", [call], self._template)
        try:
            read = self.message(ids, calls=True).get("tool_calls")
        except MalformedCall:
            read = None
        shown = self.observation(ids, [{"role": "tool", "name": "probe", "content": "probe-result"}])
        if read != call["tool_calls"] or "probe-result" not in self._text.tokens.decode(shown):
            raise Unusable("its tool calls cannot be parsed")


def _call(name: str, argument: Any) -> Message:
    function = {"name": name, "arguments": {"x": argument}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
