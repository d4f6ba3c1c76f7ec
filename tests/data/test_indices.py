import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from lightning_sac.data import create_dataloader_from_indices, load_client_indices, load_public_indices
from lightning_sac.data.clients.splits import load_splits
from lightning_sac.data.indices import find_clients, has_public_indices
from lightning_sac.errors import UsageError
from tests.toys import logs


def write(folder, client, rows, split="train"):
    path = folder / f"{split}_indices" / f"client_{client}_indices.pkl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(rows))


def test_each_split_has_its_own_file(tmp_path):
    folder = tmp_path / "my données"
    splits = {"train": [5, 2, 2], "val": [1], "test": []}
    for split, rows in splits.items():
        write(folder, 3, rows, split)
    assert {split: load_client_indices(str(folder), split, 3).tolist() for split in splits} == splits


def test_clients_come_in_natural_order_and_each_loads(tmp_path):
    for row, name in enumerate(["2", "007", "9", "09", "10", "arm-2", "arm-10", "arm_a"]):
        write(tmp_path, name, [row])
    (tmp_path / "train_indices" / "._client_1_indices.pkl").touch()
    clients = find_clients(tmp_path)
    assert clients == [2, 7, 9, "09", 10, "arm-2", "arm-10", "arm_a"]
    assert [load_client_indices(tmp_path, "train", client).item() for client in clients] == list(range(8))
    assert load_client_indices(tmp_path, "train", "002").item() == 0
    assert load_client_indices(tmp_path, "train", np.int64(7)).item() == 1
    assert find_clients(tmp_path, "val") == []


def test_public_pool(tmp_path):
    assert not has_public_indices(tmp_path)
    with pytest.raises(UsageError, match=r"public_indices\.pkl is missing"):
        load_public_indices(tmp_path)
    for rows in ([], [4, 0]):
        (tmp_path / "public_indices.pkl").write_bytes(pickle.dumps(rows))
        assert has_public_indices(tmp_path) == bool(rows)
        assert load_public_indices(tmp_path, num_rows=5).tolist() == rows
    with pytest.raises(UsageError, match=r"public_indices\.pkl holds 4 .* has 4 rows"):
        load_public_indices(tmp_path, num_rows=4)


@pytest.mark.parametrize(
    ("split", "client", "message"),
    [
        ("train", 1, r"client_1_indices\.pkl is missing.*: 0\."),
        ("val", 0, "no val indices.*none"),
        ("validation", 0, "'train', 'val' or 'test'"),
        ("train", "../0", "not a path"),
        ("train", 0, r"client_0_indices\.pkl holds 12 at position 1.*out of range"),
    ],
)
def test_mistakes(tmp_path, split, client, message):
    write(tmp_path, 0, [9, 12])
    with pytest.raises(UsageError, match=message):
        load_client_indices(tmp_path, split, client, num_rows=10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train_indices/CLIENT_007_Indices.PKL", "train"),
        ("Train_Indices/client_7_indices.pickle", "train"),
        ("training_indices/client_7_indices.pkl", "train"),
        ("valid_indices/client_7_indices.pkl", "val"),
        ("Validation_indices/Client_7_indices.pkl", "val"),
        ("testing_indices/client_7_indices.pkl", "test"),
    ],
)
def test_other_spellings_are_read(tmp_path, name, split):
    write(tmp_path, 0, [1])
    for path, rows in ((name, [2]), ("Public_Indices.pickle", [3]), ("README.md", []), ("logs.h5", [])):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(pickle.dumps(rows))
    assert find_clients(tmp_path, split)[-1] == 7
    assert load_client_indices(tmp_path, split, 7).tolist() == [2]
    assert has_public_indices(tmp_path)
    assert load_public_indices(tmp_path).tolist() == [3]
    splits = load_splits(logs().recording(), tmp_path, None, "train")
    assert (splits.rows[split][7].tolist(), splits.public.tolist()) == ([2], [3])


@pytest.mark.parametrize(
    "name",
    [
        "train_indices/client_0_indices.pickle",
        "train_indices/Client_0_indices.pkl",
        "training_indices/client_0_indices.pkl",
        "train_indices/client_1_indices.pkl.bak",
        "train_indices/client_1_indices.npy",
        "train_indices/client1.pkl",
        "train_indices/client_1.json",
        "train_indices/public_indices.pkl",
        "train_indices/train_indices/client_1_indices.pkl",
        "client_1_indices.pkl",
        "val_indices.pkl",
        "eval_indices/client_0_indices.pkl",
        "test/client_0_indices.pkl",
        "splits/val_indices/client_0_indices.pkl",
        "public/indices.pkl",
    ],
)
def test_a_file_that_looks_like_indices_and_is_not_read_is_named(tmp_path, name):
    write(tmp_path, 0, [1])
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    if (tmp_path / name).exists():
        pytest.skip("This file system ignores case.")
    (tmp_path / name).write_bytes(pickle.dumps([2]))
    harmless = name.endswith(".bak") or name.startswith("splits/")
    told = partial(pytest.warns, UserWarning) if harmless else partial(pytest.raises, UsageError)
    with told(match=f"not read: {name}\\. "):
        assert find_clients(tmp_path) == [0]
    with told(match=f"not read: {name}\\. "):
        assert load_splits(logs().recording(), tmp_path, None, "train").joined("train", "val").tolist() == [1]


def test_missing_folder(tmp_path):
    with pytest.raises(UsageError, match=r"no index folder at .*nowhere"):
        find_clients(tmp_path / "nowhere")


def test_2000_clients_need_one_scan_and_few_handles(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    for client in range(2000):
        write(tmp_path, f"{client:05}" if client % 2 else client, [client])
    clients = find_clients(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with monkeypatch.context() as patch:
            patch.delattr(os, "listdir")
            patch.delattr(os, "scandir")
            rows = [load_client_indices(tmp_path, "train", client).item() for client in clients]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert rows == list(range(2000))


def test_reading_imports_no_torch(tmp_path):
    write(tmp_path, 0, torch.tensor([3, 1]))
    code = (
        "import sys, lightning_sac.utils.files, lightning_sac.data.clients.partition;"
        "from lightning_sac.data import load_client_indices as load;"
        "print(load(sys.argv[1], 'train', 0), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "[3 1] False\n"


class Squares:
    num_rows, positions = 50, np.zeros(50)  # These are a robot's, and no method as a ReplayBuffer has.

    def __len__(self):
        return 50

    def __getitem__(self, row):
        assert type(row) is int
        return {"square": row**2}


def squares(loader):
    return [batch["square"].tolist() for batch in loader]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_dataloader_keeps_the_order(kind):
    assert squares(create_dataloader_from_indices(Squares(), kind([3, 1, 2]), 2, False)) == [[9, 1], [4]]


def test_dataloader_shuffles_only_its_rows():
    torch.manual_seed(0)
    (batch,) = squares(create_dataloader_from_indices(Squares(), range(10, 40), 30, True))
    assert batch != sorted(batch) == [row**2 for row in range(10, 40)]
    assert squares(create_dataloader_from_indices(Squares(), [], 4, True)) == []


@pytest.mark.parametrize(
    ("dataset", "rows", "batch_size", "message"),
    [
        (Squares(), [50], 1, "50 at position 0.*out of range"),
        (Squares(), [-1], 1, "negative"),
        (Squares(), [True, False], 1, "mask"),
        (Squares(), [1], 0, "batch_size"),
        (iter([1]), [0], 1, "map-style"),
    ],
)
def test_dataloader_mistakes(dataset, rows, batch_size, message):
    with pytest.raises(UsageError, match=message):
        create_dataloader_from_indices(dataset, rows, batch_size, False)
