"""`rlhf inspect`: what training would see. Without a model it loads no torch, and so starts at once."""

import json

from rlhf import data
from rlhf.config.schema import InspectSettings
from rlhf.runtime.console import Terminal
from rlhf.runtime.process import quiet


def inspect(settings: InspectSettings) -> data.Inspection:
    rows = data.load(settings.data, columns=settings.columns, split=settings.split)
    renderer, longest = None, 0
    if settings.model:
        from rlhf.commands.models import text_options
        from rlhf.models import Compute
        from rlhf.models.loading import load_text_side

        compute = Compute(trust_remote_code=settings.trust_remote_code)
        with quiet():
            options = text_options(settings, settings.model, compute)
            renderer, context = load_text_side(settings.model, compute, **options)
        longest = settings.longest_prompt(context, settings.max_new_tokens if rows.kind == "prompts" else 0)
    inspection = data.inspect(rows, renderer, longest)
    if settings.as_json:
        print(json.dumps(inspection.to_json(), indent=2, default=str))
    else:
        Terminal().show(inspection)
    return inspection
