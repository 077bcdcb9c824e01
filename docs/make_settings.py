"""Writes settings.md from the schema: python docs/make_settings.py"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from rlhf.cli import COMMANDS
from rlhf.config import chain, schema

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = f"""# Settings

`docs/make_settings.py` writes this page from `rlhf/config/schema.py`.

A setting has one name everywhere: `kl_coef` in YAML and Python is `--kl-coef` on the command line. Flags
override `--config`, which is a YAML file or the name of a shipped recipe. Paths in a config are looked for
beside it first, and then in the current folder; `out` is always taken from the current folder. A flag's value
`none` unsets an optional setting. A setting that could have no effect beside the others is refused.

## rlhf run

A recipe has up to five sections, which take the settings of the commands below: `sft`, `pairs`, `reward`, `rl`
and `eval`. Only `rl` is required. Each stage gets its model, data and reward from the stages before it unless
its section names others, and `eval` follows `rl`. A stage whose result is then unread is left out.
A flag such as `--rl.steps 200` sets one stage's setting.

`model` and `out` stand at the top. So may these, for every stage that has them:
{", ".join(f"`{name}`" for name in chain.EVERY_STAGE)}.
These go to `rl` alone: {", ".join(f"`{name}`" for name in chain.RL_ONLY)}.
"""


def table(kind: type[schema.Settings], leave_out: type[schema.Settings] = schema.Settings) -> str:
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        default = "required" if field.is_required() else "" if field.default in (None, [], {}) else f"`{field.default}`"
        if name == "learning_rate":
            default = "`{}`; `{}` for all weights".format(*kind.LEARNING_RATES) if kind is not schema.Training else ""
        elif name in leave_out.model_fields:
            continue
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        rows.append(f"| `{field.alias or name}` | {default} | {field.description}{one_of} |")
    return "\n".join(rows)


def page() -> str:
    parts = [INTRODUCTION, f"## Every training command\n\n{table(schema.Training)}\n"]
    kinds = dict.fromkeys(kind for name, (_, kind) in COMMANDS.items() if name != "run")
    for kind in kinds:
        names = ", ".join(name for name, (_, each) in COMMANDS.items() if each is kind)
        shared = schema.Training if issubclass(kind, schema.Training) else schema.Settings
        parts.append(f"## rlhf {names}\n\n{kind.__doc__}\n\n{table(kind, shared)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
