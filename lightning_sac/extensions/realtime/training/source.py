"""Online data from actors that keep their own pace."""

import math
import secrets
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_sac.core.options import validated
from lightning_sac.envs.rollout import Act
from lightning_sac.envs.settings import GymSettings
from lightning_sac.errors import require
from lightning_sac.extensions.realtime.training.collector import RealtimeCollector
from lightning_sac.extensions.realtime.training.robots import Robots
from lightning_sac.training.online import OnlineData
from lightning_sac.training.protocols import overrides
from lightning_sac.utils import remote

FOLDER = "realtime"


def open_robots(data: Any, trainer: Trainer | None) -> Robots:
    """`data` is the `ReplayDataModule`."""
    settings, model = data.realtime, getattr(trainer, "lightning_module", None)
    require(data.ranks.count == 1, "Actors feed one learner, so realtime needs one device.")
    require(
        not overrides(model, "explore"),
        "An actor does not run your explore. Put the change in an actor.head.",
    )
    root = trainer.default_root_dir if trainer else "."
    require(
        settings.folder or data.env is None or not remote.is_url(root),
        "The actor keeps its steps on a local disk. Set realtime.folder.",
    )
    folder = Path(settings.folder or Path(root, FOLDER)).expanduser().absolute()
    controller = getattr(model, "controller", None)
    options = {"base": controller, "seed": data.ranks.new_seed()}
    return Robots(settings, folder, data.env, data.gym, data.extras, **options)


def check_arguments(data: Any) -> None:
    settings = data.realtime
    require(
        (data.env is None) == (settings.rate is None),
        "realtime.rate runs env on this machine, so give both. For actors elsewhere alone, give neither.",
    )
    require(
        data.num_envs == 1 and not data.gym.asynchronous, "An actor steps one environment. Start more actors."
    )
    require(data.hparams["collector"] is None, "With realtime the actors collect, so leave out collector.")
    plain = GymSettings(action_repeat=data.gym.action_repeat, masks=data.gym.masks)
    require(
        data.eval_env is not None or data.gym == plain,
        "An actor elsewhere makes its own environment. Give the gym settings to lightning-sac act --gym.",
    )


class RealtimeData(OnlineData):
    """It stores whatever has come. An update waits only if it would run ahead of the steps.

    Attributes:
        checkpoints: Whether the run saves any. If not, the actors need not keep what has been stored.
    """

    collector: RealtimeCollector
    checkpoints = True

    def start(self, envs: Any, *arguments: Any, **options: Any) -> None:
        earlier = getattr(self, "collector", None)
        if earlier is None:
            state = options["saved"][0] if options["saved"] else {}
            self._saved = validated(dict[str, int], state.get("streams", {}), "streams")
            self._run = (
                validated(str, state.get("run", ""), "run") if "streams" in state else secrets.token_hex(8)
            )
        envs.begin_run(self._run, resumed=bool(earlier or options["saved"]))
        options["horizon"] = None
        super().start(envs, *arguments, **options)
        self.collector.begin(earlier.stored if earlier else self._saved, self._saved)

    def _collect(self, steps: float, act: Act | None) -> None:
        collector = self.collector
        enough = max(math.inf if self.limit is None else self.limit, self.scheduled + steps)
        collector.resting = self.collected >= enough and collector.ring.size > 0
        self.collected += collector.poll(act)
        super()._collect(steps, act)
        if act is None:  # The first update may take long, and the warm-up must not go on meanwhile.
            collector.robots.end_warm_up()
        if not self.checkpoints:
            collector.robots.server.saved = collector.stored

    def finish(self) -> None:
        collector = self.collector
        collector.robots.rest()
        collector.robots.server.check = None
        self.collected += collector.store_all()
        collector.end_episodes()

    def metrics(self) -> dict[str, float]:
        return self.collector.metrics() | {"steps_behind": self.collected - self.scheduled}

    def state(self, folder: str) -> dict[str, Any]:
        self._in_checkpoint = dict(self.collector.stored)
        return super().state(folder) | {"streams": self._in_checkpoint, "run": self._run}

    def prune(self) -> None:
        super().prune()
        self._saved = self.collector.robots.server.saved = getattr(self, "_in_checkpoint", self._saved)
