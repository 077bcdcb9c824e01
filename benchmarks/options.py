"""Command-line options and output that the benchmarks share."""

import json
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from dataclasses import fields
from pathlib import Path

from tuning import Tuning

SIDES = ("ours", "trl")


def common_parser(description: str, model: str) -> ArgumentParser:
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=model, help="a Hub name or a folder (default: %(default)s)")
    parser.add_argument("--only", choices=SIDES, help="run one side")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def add_training_options(parser: ArgumentParser) -> None:
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    add_overrides(parser, "--trl", Tuning, "override one of TRL's tuned settings")


def add_overrides(parser: ArgumentParser, flag: str, schema: type, purpose: str) -> None:
    """A repeatable `FLAG name=value`, for the fields of a dataclass."""
    names = [field.name for field in fields(schema)]

    def setting(text: str) -> tuple[str, object]:
        name, equals, value = text.partition("=")
        if name not in names or not equals:
            raise ValueError(text)
        try:
            return name, json.loads(value.lower().replace("none", "null"))
        except ValueError:
            return name, value

    help_line = f"{purpose}: {', '.join(names)}"
    parser.add_argument(flag, type=setting, action="append", default=[], metavar="NAME=VALUE", help=help_line)


def sides(only: str | None) -> tuple[str, ...]:
    return (only,) if only else SIDES


def save(path: Path | None, results: object) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
