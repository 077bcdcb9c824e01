"""What the settings of all commands do. They are put together from groups, which are the sections of --help."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from rlhf.errors import UserError


class IdleSetting(UserError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the setting {name} would have no effect: {reason}")
        self.name = name


class Settings(BaseModel):
    """A command, and each of its groups, may define two methods, which the functions below collect.

    `implied(given)` gives defaults that depend on other settings. `idle()` gives the settings that would change nothing
    beside the others, each with the reason.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, validate_by_name=True
    )

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, given: dict[str, Any]) -> dict[str, Any]:
        return implied(cls, given) | given

    @model_validator(mode="after")
    def _refuse_idle(self) -> Self:
        usual = defaults(type(self), dict(self))
        for name, reason in idle(self).items():
            if getattr(self, name) != usual[name]:
                raise IdleSetting(name, reason)
        return self


def groups(kind: type[Settings]) -> list[type[BaseModel]]:
    return [base for base in kind.__bases__ if base is not Settings]


def sections(kind: type[Settings]) -> dict[str, list[str]]:
    """The names of the settings under the titles of --help. A group's title is its docstring."""
    titles = {name: str(group.__doc__) for group in groups(kind) for name in group.model_fields}
    found: dict[str, list[str]] = {"Required": [], "Settings": []} | {title: [] for title in titles.values()}
    for name, field in kind.model_fields.items():
        found["Required" if field.is_required() else titles.get(name, "Settings")].append(name)
    found["Required"].reverse()  # pydantic lists the last group's fields first
    return {title: names for title, names in found.items() if names}


def implied(kind: type[Settings], given: dict[str, Any]) -> dict[str, Any]:
    rules = [vars(each)["implied"].__func__ for each in (*groups(kind), kind) if "implied" in vars(each)]
    return {name: value for rule in rules for name, value in rule(kind, given).items()}


def defaults(kind: type[Settings], given: dict[str, Any]) -> dict[str, Any]:
    return {name: field.default for name, field in kind.model_fields.items()} | implied(kind, given)


def idle(settings: Settings) -> dict[str, str]:
    rules = [vars(each)["idle"] for each in type(settings).__mro__ if "idle" in vars(each)]
    return {name: reason for rule in rules for name, reason in rule(settings).items()}
