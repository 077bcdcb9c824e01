"""`rlhf chat`: talk to a model, beside its reference if asked."""

import sys
from itertools import count

from rlhf.commands.models import text_options
from rlhf.config.schema import ChatSettings
from rlhf.data import Content, Message, Prompt
from rlhf.generation import Sampler
from rlhf.models import Policy
from rlhf.models.loading import check_same_vocabulary
from rlhf.runs.run import start


def chat(settings: ChatSettings) -> None:
    """Both models answer the same conversation, which goes on from the trained model's reply."""
    _, terminal, compute = start(settings)
    if settings.reference:
        check_same_vocabulary(settings.model, settings.reference, compute)
    options = text_options(settings, settings.model, compute)
    models = {"model": Policy.load(settings.model, compute, **options)}
    models |= {"reference": Policy.load(settings.reference, compute)} if settings.reference else {}
    renderer, context = models["model"].renderer, min(model.backbone.context for model in models.values())
    samplers = {role: Sampler(model) for role, model in models.items()}
    converses = renderer.is_chat or settings.system is not None
    opening: list[Message] = [{"role": "system", "content": settings.system}] if settings.system else []
    turns, sampling = opening, settings.model_dump(include={"max_new_tokens", "temperature", "stop"})
    if sys.stdin.isatty():
        hint = "Say something. An empty line starts afresh" if converses else "Type a text for the model to continue"
        terminal.say(f"{hint}, and Ctrl-D ends.")
    for turn in count():
        try:
            line = input("you: " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            turns = opening
            continue
        asked = [*turns, {"role": "user", "content": line}]
        content: Content = asked if converses else line
        encoded = renderer.encode_prompts([Prompt(content)], context - settings.max_new_tokens)
        if not encoded.items:
            terminal.say(f"That leaves no room for a reply of {settings.max_new_tokens} tokens in {context}.")
            continue
        if encoded.shortened:
            terminal.say("(The oldest turns no longer fit, and are left out.)")
        for role, sampler in samplers.items():
            text = renderer.reply_text(
                sampler.sample([encoded.items[0].ids], [(settings.seed, turn)], **sampling)[0].ids
            )
            terminal.say(f"{role}: {text if converses else line + text}")
            if role == "model":
                turns = [*asked, {"role": "assistant", "content": text}]
