"""`rlhf recipe`: a shipped recipe and its data, copied out for editing."""

from pathlib import Path

from rlhf.config.files import copy_recipe
from rlhf.config.schema import RecipeSettings


def recipe(settings: RecipeSettings) -> Path:
    copy = copy_recipe(settings.name, Path(settings.out))
    print(f"Copied the recipe to {copy}")
    return copy
