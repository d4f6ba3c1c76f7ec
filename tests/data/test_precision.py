import numpy as np
import pytest

from lightning_sac import ReplayBuffer, ReplayDataModule, UsageError
from tests.toys import fit, tiny

NOISE = np.random.default_rng(0).uniform(-1, 1, (60, 2))


def data(name, values, **options):
    """One of `joint`, `action`, `reward` and `cost` has these values, and the others are harmless."""
    buffer, columns = ReplayBuffer(60), dict.fromkeys(["joint", "action", "reward", "cost"], NOISE)
    joint, action, reward, cost = (columns | {name: values}).values()
    for t in range(59):
        before, after = ({"fine": NOISE[i], "joint": joint[i]} for i in (t, t + 1))
        buffer.add(before, action[t], reward[t, 1], after, False, extras={"cost": cost[t]})
    return ReplayDataModule(buffer, extras=["cost"], **options)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, NOISE + np.array([0, 1e6])) for name in ("joint", "action", "reward", "cost")),
        ("joint", NOISE * 1e-6 - 40),
        ("joint", NOISE * 1e-50),
        ("joint", (NOISE * 2**26).astype(np.int32)),
        ("joint", np.arange(60) - 2**62),
    ],
)
def test_a_key_that_float32_blurs_is_named(name, values):
    with pytest.warns(UserWarning, match=f"`{name}` loses precision in float32") as caught:
        data(name, values).setup("fit")
    assert len(caught) == 1


@pytest.mark.parametrize("values", [1.7e9 + np.arange(60.0)[:, None] / 30, np.arange(60) + 2**31])
def test_a_key_that_float32_erases_is_refused(values):
    with pytest.raises(UsageError, match=r"`joint` loses precision in float32.*precision 64"):
        data("joint", values).setup("fit")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        NOISE + 1000,
        NOISE * 1e-20,
        NOISE * 1e12,
        np.full((60, 2), 1e9 + 0.1),
        0.1 + NOISE * 1e-16,
        (NOISE * 2**24).astype(np.int64),
        (NOISE + 1e6).astype(np.float32),
    ],
)
def test_values_that_float32_holds_pass(values):
    data("joint", values).setup("fit")


@pytest.mark.parametrize(
    ("name", "place", "row"), [("joint", 7, 7), ("joint", 59, 58), ("reward", 3, 3), ("cost", 0, 0)]
)
def test_overflow_is_refused_with_its_key_and_row(name, place, row):
    values = NOISE.copy()
    values[place, 1] = -1e39
    with pytest.raises(UsageError, match=rf"row {row}: `{name}` reaches 1e\+39, "):
        data(name, values).setup("fit")


def test_unsigned_timestamps_in_a_file_are_named_and_trained_on():
    times = np.arange(60, dtype=np.uint64) + 2**60
    np.savez("logs.npz", obs=times, actions=NOISE, rewards=NOISE[:, 0], timeouts=np.zeros(60))
    with pytest.warns(UserWarning, match="`observation` loses precision .* integers"):
        assert fit(tiny(backend="eager"), ReplayDataModule("logs.npz"), steps=1).global_step == 1


@pytest.mark.filterwarnings("error:.*loses precision")
def test_nothing_is_lost_in_double_precision():
    fit(tiny(backend="eager"), data("joint", NOISE + 1e6), steps=1, precision="64-true")
