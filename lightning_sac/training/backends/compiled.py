"""The eager update through `torch.compile`. Optimizer steps stay outside, so all their hooks still run."""

import warnings
from typing import Any

import torch

from lightning_sac.training import compat
from lightning_sac.training.backends.eager import Descend, Eager
from lightning_sac.training.optimization import OptimizerStep


class Compiled(Eager):
    """What does not trace, such as a branch on a tensor's value, runs eagerly between two graphs."""

    name = "compiled"

    def __init__(self, step: OptimizerStep, descend: Descend) -> None:
        super().__init__(step, torch.compiler.disable(descend))
        self.algorithm = torch.compile(self.algorithm, backend=_compile_or_give_way, dynamic=False)


def _compile_or_give_way(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    try:
        # Without the option, compiled code would draw other random numbers than eager code.
        return compat.inductor()(graph, inputs, config_patches={"fallback_random": True})
    except Exception as error:  # Most often there is no C++ compiler.
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"The update runs eagerly, as it could not be compiled: {reason}", stacklevel=2)
        return graph.forward
