"""A benchmark command: parts that are functions, each with its options, its CSV file and its table."""

import argparse
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import UnionType
from typing import Any

from harness import runner
from harness.records import RESULTS, Rows, append, claim, cpu_model, only_cpu, read

SEEDS = (0, 1, 2)
Function = Callable[..., Any] | str
"""A function at the top of a module in `benchmarks`, or its `module:name`."""


class Bench(ExitStack):
    """Makes the runs of one part, and records them.

    With `resumes`, a run that is in the file is not made again. Otherwise the first result replaces the file,
    so that times are only compared with those of the same sitting.
    """

    def __init__(self, output: Path, cores: Sequence[int], resumes: bool) -> None:
        super().__init__()
        self.output, self.cores, self.resumes, self.failures = output, cores, resumes, 0
        self._codes: dict[str | None, runner.Code] = {}
        self._replaces = not resumes

    def code(self, revision: str | None = None) -> runner.Code:
        if revision not in self._codes:
            self._codes[revision] = self.enter_context(runner.frozen(revision))
        return self._codes[revision]

    def call(
        self,
        function: Function,
        arguments: dict[str, Any],
        all_cores: bool = False,
        revision: str | None = None,
        **options: Any,
    ) -> Any:
        """`runner.call`, by default on the first core."""
        if not isinstance(function, str):
            module = Path(inspect.getfile(function)).relative_to(RESULTS.parent).with_suffix("")
            function = f"{'.'.join(module.parts)}:{function.__name__}"
        cores = self.cores if all_cores else self.cores[:1]
        return runner.call(function, arguments, self.code(revision), cores, **options)

    def record(self, *rows: dict[str, Any], revision: str | None = None) -> None:
        if self._replaces:
            self.output.unlink(missing_ok=True)
            self._replaces = False
        origin = {"revision": self.code(revision).revision, "cpu": cpu_model()}
        append(self.output, *(row | origin for row in rows))
        print(rows[-1], flush=True)

    def has(self, labels: dict[str, Any]) -> bool:
        texts = {name: str(value) for name, value in labels.items()}
        return self.resumes and any(texts.items() <= row.items() for row in read(self.output))

    def run(
        self, labels: dict[str, Any], function: Function, arguments: dict[str, Any], **options: Any
    ) -> None:
        """Record the row, or the list of rows, that `function` returns. A failure does not end the part."""
        with claim(self.output, labels) as is_mine:
            if not is_mine or self.has(labels):
                return
            try:
                result = self.call(function, arguments, **options)
            except runner.RunFailed as error:
                print(f"{labels}: {error}", file=sys.stderr, flush=True)
                self.failures += 1
                return
            rows = result if isinstance(result, list) else [result]
            self.record(*(labels | row for row in rows), revision=options.get("revision"))


def add_options(parser: argparse.ArgumentParser, part: Callable[..., None]) -> None:
    """An option for each parameter after `bench`. One without a default is positional."""
    for name, parameter in list(inspect.signature(part).parameters.items())[1:]:
        kind, options = parameter.annotation, {}
        if isinstance(kind, UnionType):  # Such as `Path | None`.
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is Sequence:
            kind, options = typing.get_args(kind)[0], {"nargs": "+"}
        if kind is bool:
            options["action"] = "store_true"
        else:
            options["type"] = absolute if kind is Path else kind
        if parameter.default is parameter.empty:
            parser.add_argument(name, **options)
        else:
            flag = f"--{name.replace('_', '-')}"
            parser.add_argument(flag, default=parameter.default, help="by default %(default)s", **options)


def absolute(path: str) -> Path:
    """Workers have another working folder."""
    return Path(path).expanduser().absolute()


def main(description: str, parts: dict[Callable[..., None], Callable[[Rows], str]], resumes: bool) -> None:
    """`parts` maps each part to the function that makes its table. COMMAND PART writes COMMAND_PART.csv."""
    form = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(description=description, **form)
    choices = parser.add_subparsers(required=True, metavar="PART")
    for part in parts:
        text, name = inspect.getdoc(part) or "", part.__name__
        choice = choices.add_parser(name, help=text.partition("\n")[0], description=text, **form)
        choice.set_defaults(part=part)
        add_options(choice, part)
        output = RESULTS / f"{Path(inspect.getfile(part)).stem}_{name}.csv"
        choice.add_argument("--output", type=Path, default=output, help=f"by default results/{output.name}")
        choice.add_argument("--cores", nargs="+", type=int, default=runner.allowed_cores())
        choice.add_argument("--report", action="store_true", help="run nothing, and print the table")
    options = vars(parser.parse_args())
    part, output, only_report = options.pop("part"), options.pop("output"), options.pop("report")
    with Bench(output, options.pop("cores"), resumes) as bench:
        try:
            if not only_report:
                part(bench, **options)
        except runner.RunFailed as error:
            raise SystemExit(str(error)) from None
    if rows := read(output):
        if not resumes:
            print(f"\nOn {only_cpu(rows)}.")
        print(f"\n{parts[part](rows)}")
    elif only_report:
        raise SystemExit(f"{output} has no results.")
    if bench.failures:
        raise SystemExit(f"{bench.failures} runs failed.")
