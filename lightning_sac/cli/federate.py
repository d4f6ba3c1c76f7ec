"""Train one policy on several sites' logs with Flower, without moving the logs.

It runs a SuperLink, and a SuperNode for each data set, on this machine. Run it again to resume.
With --write_app it only writes the app, for `flwr run` on real sites.
"""

import argparse
import os
import re
import signal
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lightning_sac.cli.configs import plain_config
from lightning_sac.cli.parser import CommandParser
from lightning_sac.core.options import as_group, merge, to_plain
from lightning_sac.data.clients import fleet
from lightning_sac.data.datasets import anchored
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.formats.arguments import add_read_arguments, read_options
from lightning_sac.errors import import_extra, require
from lightning_sac.integrations.flower.local import LocalFederation, write_app
from lightning_sac.integrations.flower.settings import RunSettings
from lightning_sac.settings import Settings
from lightning_sac.training.stored_data import as_stored
from lightning_sac.utils.private import without_private

OF_THE_PRESET = ("actor", "critic")


def main(argv: list[str]) -> None:
    arguments = _parser().parse_args(argv)
    model, data = _configs(arguments.config)
    dataset = (
        arguments.dataset[0] if len(arguments.dataset) == 1 else arguments.dataset or data.get("dataset")
    )
    data.pop("dataset", None)
    data = merge(data, {"read": _changed(read_options(arguments))})
    given = {
        own.name: value for own in fields(RunSettings) if (value := getattr(arguments, own.name)) is not None
    }
    if every := model.get("federation", {}).get("every"):
        model["federation"]["every"] = given.setdefault("updates", every)
    if data.pop("personal", False):
        given["personal"] = True
    settings = RunSettings(**given)
    if arguments.write_app:
        require(not dataset, "On real sites, each SuperNode names its own data set. Leave them out here.")
        settings = replace(settings, output=without_private(settings.output))  # The app goes to every site.
        write_app(arguments.write_app, as_stored(model), as_stored(data), settings)
        start = f"FLWR_TELEMETRY_ENABLED=0 flwr run {arguments.write_app} SUPERLINK --stream"
        print(f"Wrote the app. Start it with: {start}")
        return

    import_extra("flwr", "flower")
    require(dataset, "Give the sites' data sets, as paths, a folder or a pattern.")
    require("index_dir" not in data, "Each site has only its own rows, so leave out index_dir.")
    found = fleet.resolve(dataset, as_group(ReadOptions, data.pop("read"), "read"))
    require(isinstance(found, fleet.Fleet), f"{dataset} is one data set. Give one for each site.")
    require(
        settings.sites <= len(found.members) or "sites" not in given,
        f"There are only {len(found.members)} data sets.",
    )
    folder = Path(settings.output).expanduser().absolute()
    settings = replace(settings, sites=given.get("sites", len(found.members)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the other processes are stopped too.
    with LocalFederation(folder, max((os.cpu_count() or 1) // len(found.members), 1)) as federation:
        write_app(app := federation.home("app"), model, data, settings)
        federation.start_link()
        for name, member in found.members.items():
            federation.start_site(str(name), _site_arguments(member.fitted()))
        federation.start_run(app)
        federation.wait()


def _configs(names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the model and of the data module. The networks are those of the preset `federated`."""
    preset = plain_config("federated")
    config: dict[str, Any] = {"model": {name: preset["model"][name] for name in OF_THE_PRESET}, "data": {}}
    for name in names:
        own = plain_config(name)
        others = [key for key in own if key not in config and own[key] != preset.get(key)]
        require(
            not others,
            f"federate takes the model and the data of a config, and {name} has {', '.join(others)} too.",
        )
        config = merge(config, {key: own[key] for key in own if key in config})
    as_group(Settings, config["model"], "model")  # A mistake is reported before any process starts.
    return config["model"], config["data"]


def _site_arguments(member: fleet.Member) -> dict[str, Any]:
    return {"dataset": to_plain(anchored(member.source)), "read": _changed(member.options)}


def _changed(options: ReadOptions) -> dict[str, Any]:
    return {name: value for name, value in to_plain(options).items() if value != getattr(ReadOptions, name)}


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser("federate", __doc__)
    parser.add_argument("dataset", nargs="*", help="the sites' data sets: paths, a folder or a pattern")
    parser.add_argument(
        "--config", action="append", default=[], help="a preset or a file with model and data, as for fit"
    )
    parser.add_argument("--write_app", metavar="FOLDER", type=Path, help="only write the Flower app")
    helps = dict(re.findall(r"^ +(\w+): (.*)$", RunSettings.__doc__ or "", re.MULTILINE))
    for own in fields(RunSettings):
        default = "all" if own.name == "sites" else own.default
        kind: dict[str, Any] = {"type": type(own.default)}
        if isinstance(own.default, bool):
            kind = {"action": "store_true", "default": None}
        parser.add_argument(f"--{own.name}", help=f"{helps.get(own.name)} ({default})", **kind)
    add_read_arguments(parser)
    return parser
