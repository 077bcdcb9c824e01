"""`rlhf inspect`: what training would see. Without a model it loads no torch, and so starts at once."""

import json

from rlhf import data
from rlhf.config.schema import LONGEST_BY_DEFAULT, InspectSettings
from rlhf.runtime.console import Terminal


def inspect(settings: InspectSettings) -> data.Inspection:
    rows = data.load(settings.data, columns=settings.columns, split=settings.split)
    codec, context = None, LONGEST_BY_DEFAULT
    if settings.model:
        from rlhf.engine.loading import Compute, load_text_side
        from rlhf.runtime.process import quiet_libraries

        quiet_libraries()
        compute = Compute(trust_remote_code=settings.trust_remote_code)
        codec, context = load_text_side(settings.model, compute, format=settings.format)
    inspection = data.inspect(rows, codec, settings.max_length or min(context, LONGEST_BY_DEFAULT))
    if settings.as_json:
        print(json.dumps(inspection.to_json(), indent=2, default=str))
    else:
        Terminal().show(inspection)
    return inspection
