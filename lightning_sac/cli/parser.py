"""The parser of the commands that are not LightningCLI's."""

import argparse
from typing import NoReturn

from lightning_sac.core.config_text import whole_number
from lightning_sac.core.options import suggestion
from lightning_sac.errors import UsageError


def flag_hint(message: str, arguments: list[str], parser: argparse.ArgumentParser) -> str:
    """The nearest option to an unknown flag that `message` names."""
    known = [name for action in parser._actions for name in action.option_strings]
    flags = (argument.partition("=")[0] for argument in arguments if argument.startswith("--"))
    return next((suggestion(f, known) for f in flags if f not in known and f.lstrip("-") in message), "")


class CommandParser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"lightning-sac {command}", description=description)
        self.register("type", int, whole_number)

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments:")[2].split()
        raise UsageError(f"{message}.{flag_hint(message, unknown, self)} See {self.prog} --help.")
