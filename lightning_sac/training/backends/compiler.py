"""`torch.compile` as the backends use it: its options, its cache on disk, and its private names.

Importing this imports torch's compiler, which takes a second or two. Check it after upgrading torch.
"""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from llvmlite import binding
from torch import Tensor, fx
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._functorch import config as autograd_config
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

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
        errors: What tracing, compiling and running a graph raise. Torch's operators raise the first as well.
        final_errors: No form works without a C++ compiler, or if the code needs one graph after another.
    """

    errors = (RuntimeError, AssertionError, FailOnRecompileLimitHit)
    final_errors = (InvalidCxxCompiler, FailOnRecompileLimitHit)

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
            # Inputs are read before the first stage, so a `grad` among them would be the last update's.
            if any("member='grad'" in repr(getattr(n, "_dynamo_source", None)) for n in graph.graph.nodes):
                raise NotImplementedError("The update reads a parameter's grad.")
            return StagedGraph(graph, self.step, self._generate_stage) if run is None else run(graph)

        return _traced_under(TRACING, torch.compile(function, backend=backend, fullgraph=True))

    def in_pieces(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What does not trace runs eagerly between two graphs."""
        compiled = torch.compile(function, backend=self._generate_piece)
        return _traced_under(TRACING | {"skip_nnmodule_hook_guards": False}, compiled)

    def _generate_stage(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
        """Inductor uses its cache only within a tracing context, and a graph of our own has none."""
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            return self._generate(graph, inputs)

    def _generate_piece(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        """By default, its backward graph would be compiled only within the first backward pass."""
        with autograd_config.patch(force_non_lazy_backward_lowering=True):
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


def _traced_under(options: dict[str, Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Any call of a compiled function may trace it anew, so each runs under these settings of the tracer."""
    patch = torch._dynamo.config._make_closure_patcher(**options)

    def call(*arguments: Any) -> Any:
        revert = patch()
        try:
            return compiled(*arguments)
        finally:
            revert()

    return call


def keep_cache_on_disk() -> None:
    """Unless the user has chosen a folder, take one that survives a reboot, as torch's own does not."""
    if os.environ.get(CACHE_VARIABLE) not in (None, default_cache_dir()):  # Torch sets its default there.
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
