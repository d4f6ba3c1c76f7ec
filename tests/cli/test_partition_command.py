import pickle

import numpy as np
import pytest

from lightning_sac.cli.partition import partition
from lightning_sac.data.indices import SPLITS, find_clients, load_client_indices
from lightning_sac.errors import UsageError
from tests.toys import PUBLIC_DATA

PENDULUM = PUBLIC_DATA / "flat_h5_pendulum/pendulum_random_v1.1.0.h5"


@pytest.fixture
def dataset(tmp_path):
    """24 episodes of 5 rows; episode e returns 5 e."""
    rows = np.arange(120)
    column = np.linspace(-1, 1, 120, dtype=np.float32)[:, None]
    path = tmp_path / "logs.npz"
    np.savez(
        path,
        observations=column,
        actions=column,
        rewards=rows // 5 * 1.0,
        terminals=rows % 5 == 4,
        timeouts=rows < 0,
    )
    return str(path)


def test_files_and_table(dataset, tmp_path, capsys):
    partition([dataset, str(tmp_path / "out"), "--clients", "2", "--skew", "return", "--val", "0.25"])
    table = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert table[2:5] == [
        "0 8 (40) 3 (15) 1 (5) 27.5",
        "1 8 (40) 3 (15) 1 (5) 87.5",
        "all 16 (80) 6 (30) 2 (10) 57.5",
    ]
    paths = [tmp_path / f"out/{split}_indices/client_1_indices.pkl" for split in SPLITS]
    assert sorted(row for path in paths for row in pickle.loads(path.read_bytes())) == list(range(60, 120))


def test_many_small_clients(dataset, tmp_path, capsys):
    partition([dataset, str(tmp_path / "out"), "--clients", "22", "--public", "0.05"])
    output = capsys.readouterr().out
    assert "too few episodes for a test split: 21" in output
    assert "..." in output
    assert "public 1 (5)" in " ".join(output.split())
    assert find_clients(tmp_path / "out") == list(range(22))


def test_an_existing_folder_is_refused_before_the_data_is_read(dataset, tmp_path):
    out = str(tmp_path / "out")
    partition([dataset, out, "--clients", "3"])
    with pytest.raises(UsageError, match="already exists"):
        partition([str(tmp_path / "absent.h5"), out, "--clients", "2"])
    partition([dataset, out, "--clients", "2", "--overwrite"])
    assert find_clients(out) == [0, 1]


@pytest.mark.skipif(not PENDULUM.exists(), reason="needs the Pendulum data set")
def test_real_data(capsys):
    partition([str(PENDULUM), "splits", "--clients", "8"])
    assert "-1,22" in next(line for line in capsys.readouterr().out.splitlines() if "all" in line.split())
    parts = [load_client_indices("splits", split, client) for split in SPLITS for client in range(8)]
    assert all(len(part) and len(part) % 199 == 0 for part in parts)
    rows = np.sort(np.concatenate(parts))
    np.testing.assert_array_equal(rows, np.arange(500 * 199))
