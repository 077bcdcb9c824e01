"""YAML configs, and the recipes that ship with the package."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from rlhf.config.paths import locations, relocate
from rlhf.errors import UserError

# A wheel carries configs/ and data/ inside the package; in a checkout they lie beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
_SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_SHIPPED / "configs").glob("*.yaml"))}


def _find(name: str | Path) -> Path:
    if Path(name).is_file():
        return Path(name)
    if str(name) not in recipes():
        raise UserError(f"{name} is neither a file nor a shipped recipe ({', '.join(recipes())})")
    return recipes()[str(name)]


class _Loader(yaml.SafeLoader):
    """Reads `Learning-Rate` as `learning_rate`, and refuses a key given twice, where YAML keeps the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                key.value = key.value.strip().lower().replace("-", "_")
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def read_config(name: str | Path) -> dict[str, Any]:
    """Paths in the file are taken from its own folder if they exist there."""
    path = _find(name)
    try:
        values = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.MarkedYAMLError as error:
        raise UserError(
            f"{path}, line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings, as `name: value` lines")
    return relocate(values, path.parent)


def copy_recipe(name: str, out: Path) -> Path:
    """Copies a recipe and the shipped files that it names, in their layout. Returns the new config."""
    config = _find(name).resolve()
    if config not in recipes().values():
        raise UserError(f"{name} is not a shipped recipe ({', '.join(recipes())})")
    named = locations(read_config(config))
    sources = {config, *(Path(location) for location in named if Path(location).is_relative_to(_SHIPPED))}
    targets = {source: out / source.relative_to(_SHIPPED) for source in sources}
    for source, target in targets.items():
        if target.exists() and target.read_bytes() != source.read_bytes():
            raise UserError(f"{target} exists and differs from the recipe's: choose another --out")
    try:
        for source, target in targets.items():
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}") from None
    return targets[config]
