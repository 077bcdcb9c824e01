"""The model card of an exported model. It is made to be published, so it names local files without their folders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rlhf.config.paths import map_locations
from rlhf.models.loading import short_name


def model_card(command: str, settings: Mapping[str, Any], notes: Mapping[str, str], results: Mapping[str, Any]) -> str:
    public = map_locations(dict(settings), lambda place: short_name(place) if Path(place).is_absolute() else place)
    public.pop("out", None)
    task = "text-classification" if command == "reward" else "text-generation"
    header = {"library_name": "transformers", "pipeline_tag": task, "tags": ["rlhf", public.get("algorithm", command)]}
    if not Path(settings["model"]).exists():
        header["base_model"] = settings["model"]
    sections = {"Data": dict(notes), "Results": dict(results), "Settings": public}
    body = "".join(f"\n## {title}\n\n```yaml\n{_yaml(values)}```\n" for title, values in sections.items())
    return f"---\n{_yaml(header)}---\n\n# {public['model']}, trained with rlhf ({header['tags'][1]})\n{body}"


def _yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=1000)
