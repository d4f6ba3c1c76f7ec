"""Reads the public surface off the package: signatures, flags, config keys, presets and metric names.

`python -m tests.released.surface` prints it as JSON. surface.json is that output for the last release.
"""

import argparse
import contextlib
import inspect
import io
import json
import re
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import yaml
from lightning.pytorch.loggers import CSVLogger

from lightning_sac import GraphEncoder, ReplayDataModule
from lightning_sac.callbacks import Profile
from lightning_sac.cli import OTHER_COMMANDS, TRAINER_COMMANDS, main
from tests.toys import Counter, fit, logs, tiny, write_indices

PACKAGES = ["", ".callbacks", ".data", ".knn", ".knn.pyg", ".plots", ".utils"]
MODULES = [".settings", ".data.settings", ".envs.settings", ".networks.init", ".data.indices", ".envs.tasks"]
SINGLE_NAMES = [".data.formats:ReadOptions", ".cli:main"]
INTERNAL_METHODS = {"add_encoder_part", "explore", "prune_replay", "take_progress", "resolved", "recording"}


def public_names():
    """As `module:name`, and `module:name.method` for the methods that our own code defines."""
    names = [f"lightning_sac{name}" for name in SINGLE_NAMES]
    for suffix in PACKAGES + MODULES:
        module = import_module(f"lightning_sac{suffix}")
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
        names += [f"{module.__name__}:{n}" for n in getattr(module, "__all__", own) if n[0] != "_"]
    for name in list(names):
        found = find(name)
        for member, value in inspect.getmembers(found) if inspect.isclass(found) else ():
            origin = getattr(getattr(value, "fget", value), "__module__", "") or ""
            if member[0] != "_" and member not in INTERNAL_METHODS and origin.startswith("lightning_sac"):
                names += [f"{name}.{member}"] if inspect.isroutine(value) or hasattr(value, "fget") else []
    return sorted(names)


def find(name):
    module, _, path = name.partition(":")
    found = import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    return found


def signature(name):
    """Its parameters, as in `a b= * c= **options`, where `=` marks one that has a default."""
    found = find(name)
    if not callable(found) or (inspect.isclass(found) and issubclass(found, Exception)):
        return None
    bare = [
        inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(found).parameters.values()
    ]
    return re.sub(r"[(),]|Ellipsis", "", str(inspect.Signature(bare)))


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(list(arguments))
    return output.getvalue()


def dotted(values, prefix=""):
    for key, value in values.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


def options(command):
    """The flags of a command, or the config keys of one that LightningCLI runs, without the Trainer's."""
    if command in TRAINER_COMMANDS:
        keys = dotted(yaml.safe_load(printed(command, "--print_config")))
        return sorted(key for key in keys if not key.startswith("trainer."))
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown:
        printed(command, "--help")
    actions = shown.call_args.args[0]._actions
    return sorted(name for action in actions for name in action.option_strings or [action.dest])


def presets():
    return sorted(re.search(r"Presets: (.*)\.", printed("fit", "--help"))[1].split(", "))


def metrics(folder):
    """Every name that three short runs log between them."""
    splits = write_indices(folder / "splits", train={0: range(60)}, val={0: range(60, 90)}, test={0: [99]})
    clouds = {"env": "LightningSAC/DenseCluster-v0", "gym": {"max_points": 24}}
    online = {"random_steps": 12, "batch_size": 4, "eval_episodes": 1, "updates_per_epoch": 4}
    runs = [
        (
            tiny(offline={"adaptive": True, "cql": 1.0}),
            ReplayDataModule(logs(), index_dir=splits, updates_per_epoch=4),
            [],
        ),
        (tiny(), ReplayDataModule(env=Counter, **online), [Profile(seconds=0.01)]),
        (tiny(), ReplayDataModule(**clouds, **online), [GraphEncoder(k=2, channels=[4])]),
    ]
    names = set()
    for model, data, callbacks in runs:
        logger = CSVLogger(folder)
        trainer = fit(model, data, steps=4, callbacks=callbacks, logger=logger, log_every_n_steps=1)
        trainer.test(model, datamodule=data, verbose=False)
        names |= {*Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")}
    return sorted(name for name in names if "/" in name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        surface = {
            "signatures": {name: signature(name) for name in public_names()},
            "options": {name: " ".join(options(name)) for name in TRAINER_COMMANDS | OTHER_COMMANDS},
            "presets": presets(),
            "metrics": metrics(Path(scratch)),
        }
    print(json.dumps(surface, indent=1))
