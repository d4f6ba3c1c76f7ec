"""`fit`, `validate`, `test` and `predict`, through LightningCLI."""

import json
import logging
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from lightning_sac.callbacks.progress import RunProgress
from lightning_sac.cli.configs import resolve_configs
from lightning_sac.cli.parser import flag_hint
from lightning_sac.cli.report import print_results, write_predictions
from lightning_sac.core.class_paths import class_paths, refuse_untrusted
from lightning_sac.core.options import NOT_STORED, dotted, to_plain
from lightning_sac.data.formats.options import names_function
from lightning_sac.datamodule import ReplayDataModule
from lightning_sac.errors import UsageError, require
from lightning_sac.export.checkpoint import Header, find_checkpoint, newest_checkpoint, read_checkpoint
from lightning_sac.module import SAC
from lightning_sac.training.lifecycle import RUN_KEY
from lightning_sac.utils.files import refuse_existing

_say = rank_zero_only(logging.getLogger(__name__).info)

DEFAULT_ENV, DEFAULT_STEPS = "Pendulum-v1", 10_000


class Parser(LightningArgumentParser):
    """Reports a mistake in one line. The usage text of some hundred options would bury it."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(message)


class Command(LightningCLI):
    """Options come from the defaults, then the checkpoint, then configs and flags in their order."""

    model: SAC

    def __init__(self, arguments: list[str]) -> None:
        self._name, self._arguments = arguments[0], resolve_configs(arguments[1:])
        self._weights: dict[str, Any] | None = None
        super().__init__(
            SAC,
            ReplayDataModule,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "lightning-sac"},
            save_config_kwargs={"overwrite": True},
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
        config = self._parse()
        if config.ckpt_path is None:
            require(self._name == "fit", f"{self._name} needs a checkpoint: give --ckpt_path.")
        elif (path := self._find_checkpoint(config)) is not None:
            config = self._parse("--config", json.dumps(self._stored_options(path, config)))
            config.ckpt_path = str(path)
            self._check_not_stored(config.data)
        else:
            config.ckpt_path = None
        if self._name == "fit":
            self._fill_in_defaults(config)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings silently override the command line."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self._name].trainer
        callbacks = (
            config.callbacks
            if isinstance(config.callbacks, list)
            else [config.callbacks] * bool(config.callbacks)
        )
        if (
            config.enable_progress_bar is not False
            and not config.barebones
            and not any(isinstance(c, ProgressBar) for c in callbacks)
        ):
            callbacks = [*callbacks, RunProgress()]
        quiet = {"enable_model_summary": False} if config.enable_model_summary is None else {}
        return super().instantiate_trainer(**kwargs | quiet | {"callbacks": callbacks})

    def after_instantiate_classes(self) -> None:
        if self._weights is not None:
            self.model.load_state_dict(self._weights)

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
            refuse_existing(Path(config.output), config.overwrite)
        batches: list[Any] = (
            self.trainer.predict(**arguments, weights_only=True, return_predictions=True) or []
        )
        path = Path(config.output or Path(self.trainer.log_dir or ".") / "predictions.parquet")
        batches = [batch for own in self.model.ranks.gather(batches) for batch in own]
        if self.trainer.is_global_zero:
            refuse_existing(path, config.overwrite)
            print(f"Wrote {write_predictions(batches, path):,} rows to {path}")

    def _show_help(self, topic: str) -> NoReturn:
        parser = self._parser(self._name)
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

    def _parse(self, *stored: str) -> Any:
        try:
            self.config = self.parser.parse_args([self._name, *stored, *self._arguments])
        except UsageError as error:
            hint = flag_hint(str(error), self._arguments, self._parser(self._name))
            raise UsageError(f"{error}{hint}") from None
        return self.config[self._name]

    def _find_checkpoint(self, config: Any) -> Path | None:
        name, root = str(config.ckpt_path), config.trainer.default_root_dir
        if self._name == "fit" and name == "last" and newest_checkpoint(root) is None:
            _say("There is no checkpoint to resume from yet, so this is a new run.")
            return None
        return find_checkpoint(name, root)

    def _stored_options(self, path: Path, given: Any) -> dict[str, Any]:
        checkpoint = read_checkpoint(path)
        self._weights, settings = checkpoint["state_dict"], Header.of(checkpoint["state_dict"]).settings
        if not given.trust:
            refuse_untrusted(settings, set(class_paths(to_plain(given.as_dict()))))
        data = dict(checkpoint.get(ReplayDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {}))
        refuse_untrusted(data)  # jsonargparse imports a `class_path` wherever it stands.
        reward = dotted(data).get("read.reward")
        require(
            given.trust or given.data.read.reward is not None or not names_function(reward),
            f"The checkpoint names the reward function {reward}, and would run its code. If you trust it, "
            "pass --trust true.",
        )
        for name in ("env", "eval_env"):
            require(isinstance(data.get(name), str | None), f"{path} is damaged: its {name} is not a name.")
        if self._name == "fit" and str(given.ckpt_path) == "last":
            _refuse_other_run(path, data, given.data)
        stored = {"model": settings, "data": data}
        dataset = str(data.get("dataset"))
        gone = dataset == NOT_STORED or (Path(dataset).is_absolute() and not Path(dataset).exists())
        envs = [data.get("env"), data.get("eval_env"), given.data.env, given.data.eval_env]
        if gone and given.data.dataset is None and self._name in ("validate", "test") and any(envs):
            _say(f"The data set of the training run ({dataset}) is not here, so there are only rollouts.")
            data |= {"dataset": None, "index_dir": None, "clients": None, "read": {}}
        run = checkpoint.get(RUN_KEY)
        if self._name == "fit" and run:
            # A new limit replaces all stored ones, or one that has been reached would end the run at once.
            stored["trainer"] = {"precision": run["precision"]} | ({} if _limited(given) else run["limits"])
            data["max_env_steps"] = None if _limited(given) else data.get("max_env_steps")
        return stored

    def _check_not_stored(self, data: Any) -> None:
        if self._name != "fit" and data.env == NOT_STORED and (data.eval_env or self._name == "predict"):
            data.env = data.max_env_steps = None
        if self._name == "predict":
            data.eval_env = None
        for name, value in dotted(data.as_dict()).items():
            require(
                value != NOT_STORED,
                f"The run's {name} was a Python object, which a checkpoint cannot hold. Give "
                f"--data.{name} again.",
            )

    def _fill_in_defaults(self, config: Any) -> None:
        if config.data.dataset is None and config.data.env is None and config.ckpt_path is None:
            config.data.env = config.data.eval_env or DEFAULT_ENV
            _say(f"There is no --data.dataset or --data.env, so this run learns {config.data.env}.")
        if not _limited(config):
            config.trainer.max_steps = DEFAULT_STEPS
        elif config.trainer.max_epochs is None:
            config.trainer.max_epochs = -1


def _refuse_other_run(path: Path, stored: dict[str, Any], given: Any) -> None:
    """The newest run under the root may be of another task with the same shapes."""
    for name in ("env", "dataset"):
        before, now = stored.get(name), to_plain(given[name])
        if isinstance(before, str) and isinstance(now, str) and NOT_STORED not in (before, now):
            require(
                before in (now, str(Path(now).expanduser().resolve())),
                f"The last checkpoint, {path}, has the {name} {before}, not {now}. Give this run its own "
                "--trainer.default_root_dir, or name the file to go on from it all the same.",
            )


def _limited(config: Any) -> bool:
    trainer = config.trainer
    limits = (trainer.max_epochs, trainer.max_time, config.data.max_env_steps)
    return trainer.max_steps != -1 or any(limit is not None for limit in limits)


def main(arguments: list[str]) -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    Command(arguments)
