"""The `rlhf` command. Its flags are the fields of the settings."""

import argparse
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from rlhf.commands.dispatch import call
from rlhf.config.chain import SECTIONS
from rlhf.config.commands import COMMANDS, Command
from rlhf.config.common import LISTED_FIELDS
from rlhf.config.fields import PATHS
from rlhf.config.settings import defaults, sections
from rlhf.errors import Interrupted, UserError
from rlhf.printable import printable
from rlhf.runtime import garbage

_SECONDS_TO_EXIT = 20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


class _Once(argparse.Action):
    """For a flag that looks as if it could be repeated, as --data and --reward can."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error(f"{option_string} takes one value, and is given twice")
        setattr(namespace, self.dest, values)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack characters that data and replies hold
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command, values = parse(sys.argv[1:] if arguments is None else arguments)
        with garbage.postponed():
            call(command, values.pop("config", None), values)
        sys.stdout.flush()
    except UserError as error:
        message, status = f"error: {printable(str(error))}\n", 1
    except BrokenPipeError:  # as under `| head`
        message, status = "", 1
    except KeyboardInterrupt as stop:
        message, status = (
            f"{str(stop) or 'Interrupted.'}\n",
            128 + (stop.signal if isinstance(stop, Interrupted) else 2),
        )
    else:
        return 0
    for stream, text in ((sys.stdout, ""), (sys.stderr, message)):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # the pipe or terminal is gone, and Python would fail again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if arguments is None:  # Python waits at exit for a reward's threads, and one of them may be what hung
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()
    return status


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the settings that flags gave. They stay text: the schema converts them."""
    parser = _Parser(prog="rlhf", description="Align a small causal language model to preferences.")
    parser.add_argument("--version", action="version", version=version("rlhf"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=command.settings.__doc__,
            usage=f"%(prog)s {(command.positional or '').upper() or '[--config FILE]'} [flags]",
            allow_abbrev=False,
        )
        if name in arguments[:1]:
            _add_flags(subparser, command)

    given, unknown = parser.parse_known_args(arguments or ["--help"])
    values: dict[str, Any] = {}
    for key, value in vars(given).items():
        section, _, name = key.rpartition(".")
        (values.setdefault(section, {}) if section else values)[name] = _PARSED.get(name, lambda text: text)(value)
    if unknown and not unknown[0].startswith("--"):
        raise UserError(f"unexpected argument {unknown[0]} (see rlhf {given.command} --help)")
    if unknown:  # the schema refuses it, and knows the nearest name
        values[unknown[0][2:].split("=")[0].replace("-", "_") + " "] = None
    return values.pop("command"), values


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    fields, usual = command.settings.model_fields, defaults(command.settings, {"algorithm": command.algorithm})
    usual |= {"algorithm": command.algorithm}
    about = "A YAML file or a shipped recipe's name. Flags override it."
    parser.add_argument("--config", metavar="FILE", default=argparse.SUPPRESS, help=about)
    for title, names in sections(command.settings).items():
        group = parser.add_argument_group(title)
        for name in names:
            field = fields[name]
            if command.name == "run" and name in SECTIONS:
                for inner, inner_field in SECTIONS[name].model_fields.items():
                    _add_flag(group, f"{name}.{inner}", inner_field, argparse.SUPPRESS)
            elif name == command.positional:
                count = "*" if get_origin(field.annotation) is list else "?"
                group.add_argument(name, nargs=count, default=argparse.SUPPRESS, help=field.description)
            else:
                default = None if command.name == "run" or field.is_required() else usual[name]
                about = f"{field.description}{f' [{default}]' if default or default == 0 else ''}".replace("%", "%%")
                _add_flag(group, field.alias or name, field, argparse.SUPPRESS if name in command.hidden else about)
                if field.alias:
                    _add_flag(group, name, field, argparse.SUPPRESS)


def _add_flag(group: Any, name: str, field: FieldInfo, description: str) -> None:
    kind = field.annotation
    options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": description}
    flag = f"--{name.replace('_', '-')}"
    if kind is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, **options)
        return
    if get_origin(kind) in (list, dict):
        options |= {"nargs": "+", "action": "extend"}
    elif type(None) in get_args(kind):
        options["type"] = lambda text: None if text == "none" else text
        options |= {"action": _Once} if any(mark in field.metadata for mark in PATHS) else {}
    group.add_argument(flag, metavar=_metavar(name, field), **options)


def _metavar(name: str, field: FieldInfo) -> str:
    kind = field.annotation
    if choices := next((each for each in (kind, *get_args(kind)[:1]) if get_origin(each) is Literal), None):
        return "|".join(get_args(choices)) + "|STEP" * (name == "checkpoint")
    if name == "out" or any(mark in field.metadata for mark in PATHS):
        return "PATH"
    return "NAME=VALUE" if get_origin(kind) is dict else "VALUE"


def _mapping(flag: str, items: list[str]) -> dict[str, str]:
    if malformed := [item for item in items if "=" not in item]:
        raise UserError(f"{flag}, not {malformed[0]}")
    values: dict[str, list[str]] = {}
    for name, value in (item.split("=", 1) for item in items):
        values.setdefault(name, []).append(value)
    if repeated := [name for name, each in values.items() if len(each) > 1 and name not in LISTED_FIELDS]:
        raise UserError(f"{flag}, and {repeated[0]} is given twice")
    return {name: "|".join(each) for name, each in values.items()}


def _template_values(items: list[str]) -> dict[str, Any]:
    """Booleans and numbers are read as such, since the text "false" would count as true."""
    values: dict[str, Any] = dict(_mapping("--chat-template-kwargs takes name=value", items))
    for name, text in values.items():
        with suppress(ValueError):
            values[name] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return values


_PARSED: dict[str, Callable[[Any], Any]] = {
    "columns": partial(_mapping, "--columns takes field=column"),
    "chat_template_kwargs": _template_values,
}
