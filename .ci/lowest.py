"""Print pip constraints that pin each dependency to its lower bound in pyproject.toml.

Arguments such as `torch==2.13.0` take the place of that package's bound.
"""

import re
import sys
import tomllib
from pathlib import Path

BOUND = re.compile(r"(?P<name>[\w.-]+)(\[.*\])?>=(?P<version>[\w.]+)")


def lowest_versions(pyproject: Path) -> dict[str, str]:
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = (BOUND.match(requirement) for group in groups for requirement in group)
    return {bound["name"]: bound["version"] for bound in bounds if bound}


if __name__ == "__main__":
    versions = lowest_versions(Path(__file__).parents[1] / "pyproject.toml")
    versions |= dict(pin.split("==") for pin in sys.argv[1:])
    print("\n".join(f"{name}=={version}" for name, version in versions.items()))
