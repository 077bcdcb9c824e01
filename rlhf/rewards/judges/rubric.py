"""The YAML file that describes a judge."""

import re
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import yaml
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, field_validator, model_validator

from rlhf.errors import UserError
from rlhf.rewards.judges.cache import key_of
from rlhf.runtime.storage import digest

PAIR = ("completion_a", "completion_b")
QUOTED = ("prompt", "completion", *PAIR)
_PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w-]*\})\}|\{([^\W\d][\w-]*)\}")  # or one escaped by a second pair of braces
_MODEL_FILES = ("*.safetensors", "*model*.bin", "*config.json", "tokenizer.*", "*.jinja")
_ENDPOINT_ONLY = ("api_key_env", "concurrency", "request")


class Rubric(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    """`grades` maps each answer to its score. In a comparison, that is the score of `{completion_a}`, from 0 to 1."""

    model: str = Field(min_length=1)
    text: str = Field(alias="rubric")
    grades: dict[str, FiniteFloat] = {"A": 1.0, "B": 0.0}
    endpoint: str | None = None
    api_key_env: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    concurrency: int = Field(8, ge=1, le=256)
    request: dict[str, Any] = {}

    @property
    def placeholders(self) -> set[str]:
        return {name for _, name in _PLACEHOLDER.findall(self.text) if name}

    @property
    def columns(self) -> set[str]:
        return self.placeholders - {*QUOTED}

    @property
    def compares(self) -> bool:
        return PAIR[0] in self.placeholders

    @property
    def fingerprint(self) -> str:
        """Of all that decides its scores. A model's folder counts by its files, so that it may move."""
        model = self.model
        if not self.endpoint and (folder := Path(model)).is_dir():
            model = digest(*sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern)))
        return key_of(model, self.text, self.grades, self.endpoint, self.request)

    def filled(self, value_of: Callable[[str], str]) -> str:
        """In one pass, so that braces in a value stay text."""
        return _PLACEHOLDER.sub(lambda found: found[1] or value_of(found[2]), self.text).strip()

    @field_validator("grades", mode="before")
    @classmethod
    def _numbers_score_themselves(cls, grades: Any) -> Any:
        if isinstance(grades, list) and not all(re.fullmatch(r"-?\d+(\.\d+)?", str(each)) for each in grades):
            raise ValueError("give words their scores, as in {No: 0, Yes: 1}")
        return {str(each): each for each in grades} if isinstance(grades, list) else grades

    @field_validator("endpoint")
    @classmethod
    def _is_plain_address(cls, endpoint: str) -> str:
        parts = urlsplit(endpoint)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must be an address such as http://localhost:8080/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("it must hold no password or query. Name the variable that holds a key in api_key_env")
        return endpoint.rstrip("/").removesuffix("/chat/completions")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        scores = self.grades.values()
        if self.placeholders & {"completion", *PAIR} not in ({"completion"}, {*PAIR}):
            raise ValueError("the rubric must hold either {completion}, or both {completion_a} and {completion_b}")
        if not self.compares and "grades" not in self.model_fields_set:
            raise ValueError("grades is missing, such as [1, 2, 3, 4, 5] or {No: 0, Yes: 1}")
        if len({*scores}) < 2:
            raise ValueError("grades must have at least two different scores")
        if self.compares and (min(scores), max(scores)) != (0, 1):
            raise ValueError("a comparison's grades score completion_a from 0 to 1, as in {A: 1, Tie: 0.5, B: 0}")
        for first, second in permutations(self.grades, 2):
            if second.casefold().startswith(first.casefold()):
                raise ValueError(f"the grade {second!r} begins with {first!r}, so one token cannot tell them apart")
        if not self.endpoint and (idle := self.model_fields_set.intersection(_ENDPOINT_ONLY)):
            raise ValueError(f"{min(idle)} has no effect without an endpoint")
        if taken := self.request.keys() & {"model", "messages", "stream"}:
            raise ValueError(f"request cannot set {min(taken)}")
        return self


def read_rubric(file: str) -> Rubric:
    """A model's folder may be given from the file's own. Errors quote no value, which might be a key."""
    path = Path(file).expanduser()
    try:
        # The base loader reads all values as text, where the usual one would turn the grades Yes and No into booleans.
        values, typed = (yaml.load(path.read_bytes(), loader) for loader in (yaml.BaseLoader, yaml.SafeLoader))
    except OSError as error:
        raise UserError(f"cannot read the rubric {file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        line = f", at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(f"the rubric {file} is not YAML{line}. Begin its text with `rubric: |`") from None
    if not isinstance(values, dict):
        raise UserError(f"the rubric {file} must set model, rubric and grades, as `name: value` lines")
    try:
        rubric = Rubric.model_validate(values | {name: typed[name] for name in typed.keys() & {"request"}})
    except ValidationError as error:
        raise UserError(f"in the rubric {file}, {'; '.join(map(_problem, error.errors()))}") from None
    folder = path.parent / Path(rubric.model).expanduser()
    is_local = not rubric.endpoint and folder.is_dir()
    return rubric.model_copy(update={"model": str(folder.resolve())}) if is_local else rubric


def _problem(error: Any) -> str:
    name, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        return f"{name} is not one of model, rubric, grades, endpoint, {', '.join(_ENDPOINT_ONLY)}"
    if name == "api_key_env":
        return "api_key_env must be the name of an environment variable, such as OPENAI_API_KEY, and not the key"
    return f"{name} is missing" if error["type"] == "missing" else f"{name}: {message}" if name else message
