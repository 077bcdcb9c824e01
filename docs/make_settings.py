"""Writes settings.md, and the keyword types that editors read, from the schema: python docs/make_settings.py"""

import subprocess
import sys
import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rlhf.config import schema
from rlhf.config.commands import COMMANDS, JOBS
from rlhf.config.fields import Mark
from rlhf.config.settings import Settings, groups
from rlhf.config.training import ModelOptions

PAGE = Path(__file__).with_name("settings.md")
KEYWORDS = Path(__file__).parents[1] / "rlhf" / "config" / "keywords.py"
KINDS = [*dict.fromkeys(command.settings for command in COMMANDS.values())]
GROUPS = [
    *dict.fromkeys(group for kind in sorted(KINDS, key=lambda kind: -len(groups(kind))) for group in groups(kind))
]

INTRODUCTION = f"""# Settings

`docs/make_settings.py` writes this page from `rlhf/config/`.

A setting has one name everywhere: `kl_coef` in YAML and Python is `--kl-coef` on the command line. Only `--from` and
`--json`, which Python cannot spell, are `from_checkpoint` and `as_json` there. Flags override `--config`, which is a
YAML file or the name of a shipped recipe. Paths in a config are looked for beside it first, and then in the current
folder; `out` is always taken from the current folder. A flag's value `none` unsets an optional setting. A setting that
could have no effect beside the others is refused.

## rlhf run

A recipe has up to five sections, which take the settings of the commands below: `sft`, `pairs`, `reward`, `rl`
and `eval`. Only `rl` is required. Each stage gets its model, data and reward from the stages before it unless
its section names others, and `eval` follows `rl`. A stage whose result is then unread is left out.
A flag such as `--rl.steps 200` sets one stage's setting.

`model` and `out` stand at the top. So may these, for every stage that has them:
{", ".join(f"`{name}`" for name in schema.EVERY_STAGE)}.
These go to `rl` alone: {", ".join(f"`{name}`" for name in schema.RL_ONLY)}.
"""

KEYWORDS_HEADER = '''"""The settings as keyword arguments, for editors. docs/make_settings.py writes this file."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Place = str | PathLike[str]
Function = Callable[..., Any]
Data = Any  # a Place or several, a list of dicts, a Dataset or a DataFrame
Model = Any  # a Place, a loaded model, or for a reward a function
'''


def own_fields(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in kind.model_fields.items() if name in vars(kind).get("__annotations__", ())}


def table(fields: dict[str, FieldInfo]) -> str:
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        unset = field.default in (None, [], {}) or name == "learning_rate"
        default = "required" if field.is_required() else "" if unset else f"`{field.default}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        rows.append(f"| `{field.alias or name}` | {default} | {field.description}{one_of} |")
    return "\n".join(rows)


def commands_with(part: type[BaseModel]) -> str:
    return ", ".join(name for name, command in COMMANDS.items() if issubclass(command.settings, part))


def page() -> str:
    parts = [INTRODUCTION, "## Shared settings\n"]
    for group in GROUPS:
        parts.append(f"### {group.__doc__}: {commands_with(group)}\n\n{table(group.model_fields)}\n")
    parts.append("## Each command's own\n")
    for kind in (kind for kind in KINDS if kind is not schema.RunSettings):
        rates = getattr(kind, "LEARNING_RATES", ())
        about = kind.__doc__ + (" The learning rate is `{}`, and `{}` for all weights.".format(*rates) if rates else "")
        own = f"\n{table(own_fields(kind))}\n" if own_fields(kind) else ""
        parts.append(f"### rlhf {commands_with(kind)}\n\n{about}\n{own}")
    return "\n".join(parts)


def spelled(kind: Any, text: str) -> str:
    """A type as a caller may give it. `text` is what a string stands for."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return spelled(arguments[0], text)
    if origin in (Union, types.UnionType):
        return " | ".join(spelled(each, text) for each in arguments)
    if origin is list:
        return f"{spelled(arguments[0], text)} | Sequence[{spelled(arguments[0], text)}]"
    if origin is Literal:
        return repr(kind).removeprefix("typing.").replace("'", '"')
    if origin:
        return "dict[str, Any]" if origin is dict else "Function"
    return {str: text, type(None): "None"}.get(kind) or kind.__name__


def typed_dict(kind: type[BaseModel]) -> str:
    def title(each: type[BaseModel]) -> str:
        return each.__name__.removesuffix("Settings")

    is_command = issubclass(kind, Settings)
    bases = [*map(title, groups(kind))] if is_command else []
    lines = {}
    for name, field in own_fields(kind).items():
        marks = [mark for mark in field.metadata if isinstance(mark, Mark)]
        text = "Place" if {*marks} & {Mark.FILE, Mark.CODE} or name == "out" else "str"
        lines[name] = (
            "Data" if Mark.DATA in marks else "Model" if Mark.MODEL in marks else spelled(field.annotation, text)
        )
        if kind is schema.RunSettings and name in schema.STAGES:
            lines[name] = f"{title(JOBS[name].settings)} | None"
        if name == "model":
            lines |= {"tokenizer": "Any"} | ({"peft_config": "Any"} if kind is ModelOptions else {})
    lines.pop("run", None)
    head = f"class {title(kind)}({', '.join(bases or ['TypedDict'])}, total=False):"
    return "\n".join([head, *(f"    {name}: {kind}" for name, kind in lines.items())] if lines else [head, "    pass"])


def keywords() -> str:
    kinds = sorted(
        (kind for kind in KINDS if kind is not schema.ReportSettings), key=lambda kind: kind is schema.RunSettings
    )
    code = "\n".join([KEYWORDS_HEADER, *map(typed_dict, (*GROUPS, *kinds))])
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(KEYWORDS)]
    return subprocess.check_output(formatter, input=code, text=True)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    KEYWORDS.write_text(keywords(), encoding="utf-8")
