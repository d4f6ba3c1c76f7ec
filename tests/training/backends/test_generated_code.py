"""The one test that takes the update through torch's code generator and a C++ compiler."""

import logging
from functools import partial

from tests.training.backends.pairs import PLAIN, assert_alike, learner, offline, traces


def test_it_updates_as_the_eager_code_does(monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    small = PLAIN | {"hidden": [5]}
    model = partial(
        learner, actor=small | {"delay": 1}, critic=small | {"bins": None}, offline={"cloning": 0}
    )
    ((compiled, paths),) = traces(partial(model, backend="compiled"), offline, steps=4)
    assert paths == {True}
    assert_alike(compiled, traces(partial(model, backend="eager"), offline, steps=4)[0][0])
