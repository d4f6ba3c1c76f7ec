"""`fit`, `validate`, `test` and `predict`, through LightningCLI."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse import set_parsing_settings
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback

from lightning_sac.callbacks.final_validation import FinalValidation
from lightning_sac.callbacks.folders import run_folder
from lightning_sac.callbacks.progress import RunProgress
from lightning_sac.cli.configs import prepare_arguments
from lightning_sac.cli.option_types import Parser
from lightning_sac.cli.parser import flag_hint
from lightning_sac.cli.place import place_of
from lightning_sac.cli.report import print_results, write_predictions
from lightning_sac.cli.stored import BASES, StoredRun, is_limited, say
from lightning_sac.core.class_paths import path_of, resolve_class
from lightning_sac.core.config_text import read_yaml, untyped
from lightning_sac.core.options import NOT_STORED, PRIVATE, dotted, merge, require_given
from lightning_sac.core.parts import build_part
from lightning_sac.errors import UsageError, require
from lightning_sac.export.runs import LOGS
from lightning_sac.module import SAC
from lightning_sac.training import compat
from lightning_sac.training.builder import SETTING_NAMES
from lightning_sac.training.loading import load_weights
from lightning_sac.training.stored_data import TYPES, as_stored
from lightning_sac.utils import remote
from lightning_sac.utils.files import atomic_write, refuse_existing
from lightning_sac.utils.private import without_private

DEFAULT_ENV, DEFAULT_STEPS = "Pendulum-v1", 10_000


class SaveConfig(SaveConfigCallback):
    """Writes `config.yaml` without secrets and absolute paths."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        path = remote.join(str(trainer.log_dir), self.config_filename)  # All ranks must ask for it.
        if trainer.is_global_zero:
            config = read_yaml(self.parser.dump(self.config, skip_none=False))
            config = without_private(config | {group: as_stored(config[group]) for group in BASES})
            with atomic_write(path, overwrite=True) as partial:
                partial.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


class Command(LightningCLI):
    """Options come from the defaults, then the checkpoint, then configs and flags in their order."""

    model: SAC

    def __init__(self, arguments: list[str]) -> None:
        self._name, (self._arguments, early) = arguments[0], prepare_arguments(arguments[1:])
        if {early.get("ckpt_path"), early.get("init_from")} & {"last", "best"}:
            early["place"] = place_of(self._arguments, Parser())
        self._stored, self._early = StoredRun.find(self._name, early), early
        self._classes = {group: self._class_of(group) for group in BASES}
        compat.ignore_checkpoint_hparams(self)
        super().__init__(
            self._classes["model"],
            self._classes["data"],
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning-sac"},
            save_config_callback=SaveConfig,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Building the parsers of the commands that do not run would take most of a second.
        return {
            self._name: LightningCLI.subcommands()[self._name]
            | {"weights_only", "verbose", "return_predictions"}
        }

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--trust", type=bool, default=False, help="Import the classes that the checkpoint names."
        )
        for group, cls in self._classes.items():
            default = None if cls is BASES[group] else path_of(cls)
            parser.add_argument(
                f"--{group}_class", type=str | None, default=default, help=f"As --{group} CLASS."
            )
        if self._name == "fit":
            parser.add_argument("--init_from", type=str | None, help="Start a new run from these weights.")
        if self._name == "predict":
            parser.add_argument(
                "--output", type=str | None, help="The Parquet file. By default, in the logger's folder."
            )
            parser.add_argument(
                "--overwrite", type=bool, default=False, help="Replace that file if it exists."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if {"-h", "--help"} & {*self._arguments}:
            self._show_help(self._arguments[-1])
        shown = [argument for argument in self._arguments if argument.startswith("--print_config")]
        self._arguments = [argument for argument in self._arguments if argument not in shown]
        own = self._stored.own_arguments(self._classes) if self._stored else {}
        config = self._parse(
            {group: {n: v for n, v in own[group].items() if v != NOT_STORED} for group in own}
        )
        self._given = given = config.as_dict()
        require(
            shown or self._name == "fit" or config.ckpt_path,
            f"{self._name} needs a checkpoint: give --ckpt_path.",
        )
        require(
            config.ckpt_path == "last" or not (config.ckpt_path and given.get("init_from")),
            "--ckpt_path resumes a run, and --init_from starts a new one. Give one of them.",
        )
        options = given | {"trainer.default_root_dir": config.trainer.default_root_dir}
        if any(options.get(name) != self._early.get(name) for name in ("ckpt_path", "init_from")):
            self._stored = StoredRun.find(self._name, options)  # The flag was abbreviated.
        if (stored := self._stored) is not None:
            stored.trust = config.trust
            if stored.resumes and config.ckpt_path == "last":
                stored.refuse_other_run(given["data"])
            config = self._parse_with(merge(stored.options(given, bool(shown)), own), shown)
            if "losses" in config.model:
                config.model.losses = stored.without_repeats(config.model.losses)
        elif shown:
            self._parse({}, shown)
        if self._name == "fit" and config.ckpt_path and not (stored and stored.resumes):
            where = self._early.get("place") or config.trainer.default_root_dir or LOGS
            say(f"There is no checkpoint to resume from in {where} yet, so this is a new run.")
        config.ckpt_path = str(stored.path) if stored and (stored.resumes or self._name != "fit") else None
        if self._name == "fit":
            self._fill_in_defaults(config)
        for name, value in dotted(config.as_dict()).items():
            # The data module and the model's parts ask for what they need themselves.
            group, setting = [*name.split("."), ""][:2]
            if value == NOT_STORED or group not in BASES or setting not in (*TYPES, *SETTING_NAMES):
                require_given(value, f"--{name}")
        _place_ranks(config.trainer)

    def instantiate_classes(self) -> None:
        config = self.config
        if self._stored is not None:  # The parser builds nothing then, so what the user named is built here.
            self.config = config.clone()
            data, given = self.config[self._name].data, untyped(self._given["data"])
            if isinstance(given.get("dataset"), dict) and "class_path" in given["dataset"]:
                data.dataset = build_part(given["dataset"], object)
            for key, value in given.get("gym", {}).get("kwargs", {}).items():
                if isinstance(value, dict) and "class_path" in value:
                    data.gym.kwargs[key] = build_part(value, object)
        super().instantiate_classes()
        self.config = config

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self._name].trainer
        callbacks = config.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        if (
            config.enable_progress_bar is not False
            and not config.barebones
            and not any(isinstance(c, ProgressBar) for c in callbacks)
        ):
            callbacks = [*callbacks, RunProgress()]
        callbacks = [*callbacks, FinalValidation()]
        quiet = {"enable_model_summary": False} if config.enable_model_summary is None else {}
        return super().instantiate_trainer(**kwargs | quiet | {"callbacks": callbacks})

    def after_instantiate_classes(self) -> None:
        if (stored := self._stored) is None:
            return
        starts = self._name == "fit" and not stored.resumes
        missing, unused = load_weights(self.model, stored.model, strict=not starts)
        for keys, fate in ((missing, "start afresh"), (unused, "have no place in this model")):
            if parts := sorted({".".join(key.split(".")[:2]) for key in keys}):
                say(f"The weights {', '.join(parts)} {fate}.")

    def fit(self, **arguments: Any) -> None:
        self.trainer.fit(**arguments, weights_only=True)

    def validate(self, **arguments: Any) -> None:
        self._report(self.trainer.validate(**arguments, weights_only=True, verbose=False))

    def test(self, **arguments: Any) -> None:
        self._report(self.trainer.test(**arguments, weights_only=True, verbose=False))

    def predict(self, **arguments: Any) -> None:
        config = self.config[self._name]
        if config.output is not None:
            require(
                not Path(config.output).is_dir(), f"--output names a file, and {config.output} is a folder."
            )
            refuse_existing(config.output, config.overwrite)
        batches: list[Any] = (
            self.trainer.predict(**arguments, weights_only=True, return_predictions=True) or []
        )
        path = config.output or remote.join(run_folder(self.trainer), "predictions.parquet")
        batches = [batch for own in self.model.ranks.gather(batches) for batch in own]
        if self.trainer.is_global_zero:
            refuse_existing(path, config.overwrite)
            print(f"Wrote {write_predictions(batches, path):,} rows to {path}")

    def _show_help(self, topic: str) -> NoReturn:
        parser = compat.subcommand_parser(self, self._name)
        parser.usage = f"lightning-sac {self._name} [options]"
        parser._action_groups = [
            group
            for group in parser._action_groups
            if topic == "all" or any(action.dest.startswith(f"{topic}.") for action in group._group_actions)
        ]
        parser.print_help()
        raise SystemExit(0)

    def _report(self, results: list[Any]) -> None:
        if self.trainer.is_global_zero and results:
            print_results(results[0])

    def _class_of(self, group: str) -> Any:
        if (named := self._early.get(f"{group}_class")) is not None:
            return resolve_class(named, BASES[group])
        return BASES[group] if self._stored is None else self._stored.class_of(group)

    def _parse(self, stored: dict[str, Any], more: Sequence[str] = ()) -> Any:
        first = [f"--config={json.dumps(stored)}"] if any(stored.values()) else []
        try:
            self.config = self.parser.parse_args([self._name, *first, *self._arguments, *more])
        except UsageError as error:
            hint = flag_hint(str(error), self._arguments, compat.subcommand_parser(self, self._name))
            raise UsageError(f"{error}{hint}") from None
        return self.config[self._name]

    def _parse_with(self, stored: dict[str, Any], more: Sequence[str]) -> Any:
        """A subclass may fix some arguments, and those are no options of the command."""
        defaults = compat.subcommand_parser(self, self._name).get_defaults()
        for group in BASES:
            stored[group] = {name: v for name, v in stored[group].items() if name in self._given[group]}
            for name, value in list(stored[group].items()):
                if value == NOT_STORED and self._given[group][name] != defaults[group].get(name):
                    del stored[group][name]
            require_given({name: v for name, v in stored[group].items() if v == NOT_STORED}, f"--{group}")
        # Or the parser would build whatever a stored text or dict names.
        set_parsing_settings(instantiate_subclass_spec_in_any=False)
        config, kwargs = self._parse(stored, more), stored["data"].get("gym", {}).get("kwargs", {})
        if any(PRIVATE.search(str(kwargs.get(name))) for name in config.get("data.gym.kwargs") or ()):
            config.data.gym.kwargs = kwargs | config.data.gym.kwargs  # A secret given again drops no other.
        return config

    def _fill_in_defaults(self, config: Any) -> None:
        data = config.data
        if (
            "env" in data
            and data.env is None
            and data.get("realtime.listen") is None
            and data.get("dataset", "fixed") is None
            and not config.ckpt_path
        ):
            data.env = data.get("eval_env") or DEFAULT_ENV
            say(f"There is no --data.dataset or --data.env, so this run learns {data.env}.")
        if not is_limited(config.as_dict()):
            config.trainer.max_steps = DEFAULT_STEPS
        elif config.trainer.max_epochs is None:
            config.trainer.max_epochs = -1


def _place_ranks(trainer: Any) -> None:
    """`auto` would take Apple's GPU or a single CUDA one, and then find too few of them."""
    ranks, gpus = int(trainer.devices) if str(trainer.devices).isdigit() else 1, torch.cuda.device_count()
    if trainer.accelerator == "auto" and ranks > max(gpus, 1) and (gpus or torch.backends.mps.is_available()):
        trainer.accelerator = "cpu"
        say(f"There are fewer GPUs than the {ranks} ranks, so those run on the CPU.")


def main(arguments: list[str]) -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    Command(arguments)
