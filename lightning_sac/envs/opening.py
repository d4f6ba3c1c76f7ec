"""The environments of a data module: those that it trains in, and those that it evaluates in."""

import weakref
from collections.abc import Sequence
from typing import Any

from lightning_sac.envs.make import EnvSource, make_vector
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from lightning_sac.errors import UsageError
from lightning_sac.extensions.simulators.envs.adapters import is_simulator
from lightning_sac.extensions.simulators.envs.simulator import Simulator


class Opener:
    """It builds each batched simulator once, since some allow only one, and closes it when it goes itself."""

    def __init__(self) -> None:
        self._simulators: list[tuple[Any, Simulator]] = []

    def open(
        self,
        source: EnvSource,
        count: int,
        settings: GymSettings,
        training: bool,
        extras: Sequence[str] = (),
        batched: bool = True,
        arrays: bool = False,
    ) -> Environments:
        """Unless it is for a `batched` collector, a simulator is taken as any other vector environment.

        `arrays` asks for NumPy arrays, even from one that works with tensors.
        """
        for key, simulator in self._simulators:
            if key == (source, settings):
                return simulator
        made = make_vector(source, count, settings, training, extras if training else ())
        if made[0] is made[1] and training and count not in (1, made[0].num_envs):
            made[0].close()
            raise UsageError(
                f"num_envs is {count}, and this vector environment brings its own {made[0].num_envs}. Leave "
                "num_envs out, and give the number to the environment in gym.kwargs."
            )
        if not (batched and is_simulator(made[1])):
            return Environments(source, count, settings, training, extras if training else (), made)
        simulator = Simulator(source, made[0], settings, extras, arrays)
        weakref.finalize(self, simulator.close)
        self._simulators.append(((source, settings), simulator))
        return simulator

    def release(self, envs: Environments | None) -> None:
        """Close it, unless it is a simulator, which a later stage will need."""
        if envs is not None and not isinstance(envs, Simulator):
            envs.close()
