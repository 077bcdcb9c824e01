import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    return {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in (Requirement(line) for line in lines if not line.startswith("#"))
        for clause in requirement.specifier
        if clause.operator == operator
    }


def test_the_lowest_constraints_are_the_lower_bounds():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = versions((ROOT / "constraints-lowest.txt").read_text().splitlines(), "==")
    assert pins == versions(dependencies, ">=") and len(pins) == len(dependencies)
