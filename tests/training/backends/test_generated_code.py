"""The one test that takes the update through torch's code generator and a C++ compiler."""

import logging
from functools import partial

import torch._inductor.config

from tests.training.backends.pairs import PLAIN, assert_alike, learner, offline, traces

QUICK_BUILD = {
    "cpp.vec_isa_ok": False,  # Scalar code needs no trial builds, and far fewer headers.
    "cpp_cache_precompile_headers": False,  # Three graphs do not repay that.
    "use_joint_graph_passes": False,  # They begin by tracing dozens of patterns of attention.
    "compile_threads": 1,
}


@torch._inductor.config.patch(QUICK_BUILD)
def test_it_updates_as_the_eager_code_does(monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    small = PLAIN | {"hidden": [5]}
    model = partial(
        learner, actor=small | {"delay": 1}, critic=small | {"bins": None}, offline={"cloning": 0}
    )
    ((compiled, paths),) = traces(partial(model, backend="compiled"), offline, steps=3)
    assert paths == {True}
    assert_alike(compiled, traces(partial(model, backend="eager"), offline, steps=3)[0][0])
