import h5py
import numpy as np
import pytest

from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions
from lightning_sac.errors import UsageError
from tests.data.formats.builders import flags, pairs, steps, write_h5

pytestmark = pytest.mark.filterwarnings("error")
D4RL = steps(7) | {"terminals": flags(7, 1), "timeouts": flags(7, 4)}
D4RL_PAIRS = [(0, 1), (1, 1), (2, 3), (3, 4), (5, 6)]


@pytest.fixture(params=["h5", "npz"])
def read(request, tmp_path):
    def read(arrays, **options):
        path = tmp_path / f"set.{request.param}"
        np.savez_compressed(path, **arrays) if request.param == "npz" else write_h5(path, arrays)
        return formats.read(path, ReadOptions(**options))

    return read


def test_no_transition_crosses_an_episode(read):
    found = read(D4RL | {"infos/qpos": np.zeros((7, 2)), "metadata/weights": np.zeros(3), "metadata/seed": 1})
    assert pairs(found) == D4RL_PAIRS
    assert found.episode.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert (found.terminated.nonzero()[0].tolist(), found.truncated.nonzero()[0].tolist()) == ([1], [4])
    np.testing.assert_array_equal(found.rewards, found.actions[:, 0])
    assert "infos.qpos" in found.metadata.columns


@pytest.mark.parametrize(("flag", "transitions"), [("terminals", 5), ("timeouts", 4)])
def test_the_last_frame_counts_only_if_it_terminated(read, flag, transitions):
    arrays = steps(5) | {"terminals": flags(5), "timeouts": flags(5), flag: flags(5, 4)}
    assert read(arrays).usable.sum() == transitions


def test_column_vectors_scalar_actions_and_foreign_byte_orders(read):
    arrays = {name: D4RL[name][:, None].astype(">f8") for name in ("rewards", "terminals")}
    found = read(
        D4RL | arrays | {"actions": D4RL["rewards"], "observations": np.asfortranarray(D4RL["observations"])}
    )
    assert (found.actions.shape, found.rewards.shape, found.rewards.dtype) == ((7, 1), (7,), np.float64)
    assert pairs(found) == D4RL_PAIRS


def test_stored_next_observations_win_and_are_kept_once(read):
    following = steps(8)["observations"][1:]
    following[[1, 2, 4], 0] = [50, 60, 70]
    found = read(D4RL | {"next_observations": following})
    assert pairs(found) == [(0, 1), (1, 50), (2, 60), (3, 4), (4, 70), (5, 6), (6, 7)]
    assert len(found.observations["observation"]) == 7 + 4


def test_a_timeout_is_never_a_terminal(read):
    for done in ("auto", "terminated"):
        found = read(D4RL | {"terminals": flags(7, 1, 4)}, done=done)
        assert found.terminated.nonzero()[0].tolist() == [1]


def test_without_timeouts_ends_come_from_the_limit_or_from_next_observations(read):
    arrays = steps(8) | {"terminals": flags(8, 1)}
    assert read(arrays).episode.max() == 1
    assert read(arrays, time_limit=3).truncated.nonzero()[0].tolist() == [4, 7]
    following = steps(9)["observations"][1:] + flags(8, 4)[:, None]
    assert read(arrays | {"next_observations": following}).episode.tolist() == [0, 0, 1, 1, 1, 2, 2, 2]


def test_d3rlpy(read):
    ends = {"terminals": flags(7, 1).astype("f4"), "episode_terminals": flags(7, 1, 4, 6).astype("f4")}
    found = read(steps(7) | ends | {"discrete_action": False, "version": b"1.0"})
    assert pairs(found) == D4RL_PAIRS
    assert found.truncated.nonzero()[0].tolist() == [4, 6]


def test_stable_baselines(read):
    arrays = steps(5) | {"episode_starts": flags(5, 0, 3), "episode_returns": np.zeros(2)}
    arrays["obs"] = arrays.pop("observations")
    assert pairs(read(arrays)) == [(0, 1), (1, 2), (3, 4)]
    assert pairs(read(arrays, done="terminated")) == [(0, 1), (1, 2), (2, 2), (3, 4), (4, 4)]


def test_a_done_flag_can_be_declared(read):
    arrays = steps(4) | {"dones": flags(4, 1, 3), "infos/is_success": flags(4, 3)}
    assert read(arrays, done="terminated").terminated.sum() == 2
    assert read(arrays, done="truncated").truncated.tolist() == [False, True, False, True]
    found = read(arrays, done="success")
    assert (found.truncated.nonzero()[0].tolist(), found.terminated.nonzero()[0].tolist()) == ([1], [3])


def test_nested_observations_and_other_columns_as_keys(read):
    arrays = D4RL | {"infos/goal": np.arange(7) + 10}
    arrays["observations/arm/angle"] = arrays.pop("observations")
    arrays["next_observations/arm/angle"] = steps(8)["observations"][1:]
    assert len(pairs(read(arrays), "arm.angle")) == 7
    # The goal that follows an episode's last row is not stored.
    found = read(arrays, keys=["infos.goal", "arm.angle"])
    assert pairs(found, "infos.goal") == [(a + 10, b + 10) for a, b in D4RL_PAIRS]


def test_hdf5_links_are_followed_but_not_in_circles(tmp_path):
    arrays = {f"raw/{name}": values for name, values in D4RL.items()}
    links = {name: h5py.SoftLink(f"/raw/{name}") for name in D4RL}
    odd = {"raw/top": h5py.SoftLink("/"), "dangling": h5py.SoftLink("/gone")}
    assert pairs(formats.read(write_h5(tmp_path / "set.h5", arrays | links | odd))) == D4RL_PAIRS


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_imitation_and_its_pickled_infos(tmp_path):
    arrays = {"obs": steps(7)["observations"], "acts": np.zeros((5, 1)), "rews": np.ones(5), "indices": [2]}
    np.savez(tmp_path / "set.npz", **arrays, terminal=[True, False], infos=np.array([Trap()] * 5))
    found = formats.read(tmp_path / "set.npz")
    assert pairs(found) == [(0, 1), (1, 2), (3, 4), (4, 5), (5, 6)]
    assert (found.terminated.nonzero()[0].tolist(), found.truncated.nonzero()[0].tolist()) == ([1], [4])
    np.savez(tmp_path / "set.npz", **arrays | {"obs": steps(5)["observations"]})
    with pytest.raises(UsageError, match="has 5 rows, but 2 episodes with 5 steps need 7"):
        formats.read(tmp_path / "set.npz")


def test_pickled_observations_are_refused(tmp_path):
    np.savez(tmp_path / "set.npz", **D4RL | {"observations": np.array([Trap()] * 7)})
    with pytest.raises(UsageError, match="`observations` is a pickled array"):
        formats.read(tmp_path / "set.npz")


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite_are_located_and_can_be_skipped(read, name, value):
    arrays = D4RL | {name: D4RL[name].copy()}
    arrays[name][3] = value
    with pytest.raises(UsageError, match=r"set\.\w+, episode 1: .* NaN or infinite in row 3.*skip_episodes"):
        read(arrays)
    assert read(arrays, skip_episodes=[1]).index.tolist() == [0, 1, 5, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(6)}, "`rewards` has 6 rows and `actions` has 7"),
        ({"rewards": np.zeros((7, 2))}, "one value a row"),
        ({"next_observations": np.zeros((7, 5))}, "do not match"),
        ({"terminals": np.full(7, np.nan)}, "`terminals` is NaN in row 0"),
        ({"actions": np.array([b"left"] * 7)}, "no array of actions"),
        ({name: values[:0] for name, values in D4RL.items()}, "no steps"),
    ],
)
def test_malformed_arrays(read, change, message):
    with pytest.raises(UsageError, match=message):
        read(D4RL | change)


@pytest.mark.parametrize("keep", [0, 0.1, 0.6, 0.99])
def test_a_cut_file_is_named(read, tmp_path, keep):
    read(D4RL)
    (path,) = tmp_path.glob("set.*")
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(UsageError, match=rf"{path.name} .*damaged"):
        formats.read(path)


@pytest.mark.parametrize("shape", [(10**12, 2), (7, 10**6, 10**6)])
def test_absurd_declared_sizes_are_refused_before_anything_is_allocated(tmp_path, shape):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.create_dataset("actions", shape, "f4", chunks=(1,) * len(shape))
    with pytest.raises(UsageError, match="The limits are"):
        formats.read(tmp_path / "set.h5")
