"""`torch.compile` as the backend `compiled` uses it: its options, and its cache on disk.

Importing this imports torch's compiler, which takes a second or two.
"""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor, fx

from lightning_sac.algorithm.update import Update
from lightning_sac.training import compat
from lightning_sac.training.backends.stages import StagedGraph
from lightning_sac.training.optimization import OptimizerStep
from lightning_sac.utils.files import cache_folder

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
TRACING = {
    # A number that changes, such as `self.global_step`, becomes an input of the graph the second time.
    "allow_unspec_int_on_nn_module": True,
    # Code that still needs a new graph for each value runs eagerly after so many.
    "recompile_limit": 6,
    # We average the gradients ourselves, so graphs need not be cut to suit DDP's buckets.
    "optimize_ddp": False,
}


class UpdateInPieces(Update):
    """Each optimizer step ends a graph, and runs as it does eagerly."""

    minimize = torch.compiler.disable(Update.minimize)


class Compiler:
    """Compiles functions when they are first called.

    Attributes:
        graphs: A count that grows whenever it traces or compiles one.
    """

    def __init__(self, step: OptimizerStep) -> None:
        self.step, self.graphs = step, 0
        keep_cache_on_disk()
        # The graphs of an earlier run in this process would count towards the limit, and shape the new ones.
        torch.compiler.reset()

    def whole(
        self, function: Callable[..., Any], run: Callable[[fx.GraphModule], Any] | None = None
    ) -> Callable[..., Any]:
        """One graph, or an error. It does not notice hooks that are added later.

        `run` makes a function of the traced graph. By default, its stages are compiled.
        """

        def backend(graph: fx.GraphModule, inputs: list[Any]) -> Any:
            self.graphs += 1
            return StagedGraph(graph, self.step, self._generate_stage) if run is None else run(graph)

        compiled = torch.compile(function, backend=backend, fullgraph=True)
        return compat.with_tracing_options(compiled, TRACING)

    def in_pieces(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What does not trace runs eagerly between two graphs."""
        compiled = torch.compile(function, backend=self._generate_piece)
        return compat.with_tracing_options(compiled, TRACING | {"skip_nnmodule_hook_guards": False})

    def _generate_stage(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
        with compat.outside_the_tracer():
            return self._generate(graph, inputs)

    def _generate_piece(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        with compat.compiling_backward_at_once():
            return self._generate(graph, inputs)

    def _generate(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        self.graphs += 1
        options = {
            # Draw the random numbers that eager code draws.
            "fallback_random": True,
            # Call the kernels from C++. With small networks, calls from Python take as long as the kernels.
            "cpp_wrapper": self.step.model.device.type == "cpu",
        }
        return compat.inductor()(graph, inputs, config_patches=options)


def keep_cache_on_disk() -> None:
    """Unless the user has chosen a folder, take one that survives a reboot, as torch's own does not."""
    if os.environ.get(CACHE_VARIABLE) not in (None, compat.default_compiler_cache()):
        return
    with suppress(OSError, RuntimeError):  # Without a home that can be written, torch's folder must do.
        folder = cache_folder() / "compiled" / _kind_of_cpu()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[CACHE_VARIABLE] = str(folder)


def _kind_of_cpu() -> str:
    """The code is built with `-march=native`, and the nodes of a cluster may share a home but not a CPU."""
    features = binding.get_host_cpu_features().flatten()
    return f"{binding.get_host_cpu_name()}-{zlib.crc32(features.encode()):08x}"
