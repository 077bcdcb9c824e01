"""Where a model's files are, in a folder or on the Hub, and the error for a model that cannot be loaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers.utils import cached_file, find_adapter_config_file

from rlhf.errors import UserError

_EVERY_MODEL_TYPE = re.compile(r"\s*Model type should be one of .*")  # hundreds of names


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns a library's error into a refusal that gives its whole reason."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, the Hub client and safetensors each raise their own kinds
        cause = _EVERY_MODEL_TYPE.sub("", str(error)).strip()
        if not (cause and isinstance(error, OSError | ValueError)):
            cause = f"{type(error).__name__}: {cause}".removesuffix(": ")
        raise UserError(f"cannot load the model {name}: {cause}") from error


def find_file(name: str, filename: str) -> Path | None:
    """A file that a model need not have."""
    try:
        found = cached_file(name, filename)
    except OSError:
        return None
    return Path(found) if found else None


def adapter_config(name: str) -> Any:
    """The peft config of an adapter, and None for any other model."""
    if Path(name).exists():
        return _adapter_config.__wrapped__(name)
    if Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise UserError(f"cannot load the model {name}: there is no such folder")
    return deepcopy(_adapter_config(name))


@cache  # for a Hub name, each call is a request
def _adapter_config(name: str) -> Any:
    if not find_adapter_config_file(name):
        return None
    config = PeftConfig.from_pretrained(name)
    if not config.base_model_name_or_path:
        raise UserError(f"the adapter {name} names no base model: set base_model_name_or_path in adapter_config.json")
    return config


def base_of(name: str) -> tuple[str, str | None]:
    """The name and the revision of the whole checkpoint: an adapter's base, or else the model itself."""
    config = adapter_config(name)
    return (config.base_model_name_or_path, config.revision) if config else (name, None)
