"""A full disk or a broken download never leaves half a data set."""

import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from lightning_sac.cli import main
from lightning_sac.data import formats
from lightning_sac.data.formats.hdf5_output import create_file
from lightning_sac.data.formats.locate import minari_root
from lightning_sac.errors import UsageError
from tests.data.formats import builders

NAME = "fleet/gripper/expert-v1"


@contextmanager
def files_end_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("format", "video"), [*((name, False) for name in formats.WRITERS), ("lerobot", True)]
)
def test_wherever_the_space_ends_the_old_data_set_stays_and_the_target_is_named(format, video):
    features = {"state": ((3,), "f4"), "camera": ((32, 32, 3), "u1")}
    new, target = builders.recording(["n n n e!"] * 8, features), Path("out", "steps")
    formats.write(new, "whole/steps", format, video)
    largest = max(path.stat().st_size for path in Path("whole").rglob("*") if path.is_file())
    formats.write(builders.recording(["n e!"]), target, format)
    for size in [1, largest - 1, *np.random.default_rng(0).integers(2, largest, 6).tolist()]:
        with pytest.raises(UsageError, match=r"^out.steps could not be .*too large"), files_end_at(size):
            formats.write(new, target, format, video, overwrite=True)
        assert list(Path("out").iterdir()) == [target]
    assert formats.read(target).num_rows == 2


def test_hdf5_reads_back_what_the_disk_refused():
    values = np.arange(100_000)
    with pytest.raises(OSError, match="too large"), files_end_at(5000), create_file(Path("a.h5")) as file:  # noqa: PT012
        file["values"] = values
        read = file["values"][()]
    assert np.array_equal(read, values)


@pytest.mark.parametrize(
    ("target", "message"), [("file/steps", "Not a directory"), ("s3://lab/steps", "URL")]
)
@pytest.mark.parametrize("command", ["collect {} --env=Missing-v0", "convert missing {}"])
def test_an_impossible_target_is_refused_before_any_work(command, target, message, capsys):
    Path("file").touch()
    with pytest.raises(SystemExit):
        main(command.format(target).split())
    assert message in capsys.readouterr().err


class Server:
    """Minari's storage, with a connection that breaks after `files_left` files."""

    def __init__(self, folder, storage):
        self.folder, self.files_left, self.error = folder, 100, ConnectionError("reset by peer")
        folder.mkdir()
        box, steps = gym.spaces.Box(-1, 1, (1,)), np.zeros((3, 1), np.float32)
        store = MinariStorage.new(folder / "data", box, box, data_format=storage)
        ends = {"terminations": [False, True], "truncations": [False, False]}
        store.update_episodes([EpisodeBuffer(None, None, None, steps, steps[1:], [0.0, 1.0], **ends)] * 2)
        self.record = {"dataset_id": NAME, "minari_version": minari.__version__}
        store.update_metadata(self.record)
        self.files = sorted((path for path in folder.rglob("*") if path.is_file()), reverse=True)

    def list_datasets(self, prefix=None):
        return [NAME]

    def list_namespaces(self):
        return ["fleet", "fleet/gripper"]

    def get_dataset_metadata(self, dataset_id):
        return self.record

    def download_namespace_metadata(self, namespace, path):
        (path / namespace).mkdir(parents=True, exist_ok=True)
        (path / namespace / "namespace_metadata.json").write_text("{}")

    def download_dataset(self, dataset_id, path):
        for file in self.files[: self.files_left]:
            target = path / dataset_id / file.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        if self.files_left < len(self.files):
            raise self.error


@pytest.fixture(params=["hdf5", "arrow"])
def server(request, tmp_path, monkeypatch):
    server = Server(tmp_path / "server", request.param)
    for module in (minari.storage.hosting, minari.namespace):
        monkeypatch.setattr(module, "get_cloud_storage", lambda **_: server)
    return server


@pytest.mark.parametrize("error", [ConnectionError("reset by peer"), KeyboardInterrupt()])
def test_a_download_that_breaks_at_any_file_is_made_again(server, error):
    root, server.error = minari_root(), error
    for count in range(len(server.files)):
        server.files_left = count
        with pytest.raises((UsageError, KeyboardInterrupt)):
            formats.read(NAME)
        assert not any(path.is_dir() for path in root.iterdir())
    server.files_left = 100
    assert formats.read(NAME).num_rows == 4
    assert minari.load_dataset(NAME).total_steps == 4
    assert minari.namespace.list_local_namespaces() == ["fleet", "fleet/gripper"]


def test_what_minaris_own_broken_download_left_is_completed_or_named(server):
    for count in range(1, len(server.files)):
        shutil.rmtree(minari_root(), ignore_errors=True)
        server.files_left = count
        with pytest.raises(ConnectionError):
            minari.download_dataset(NAME)
        server.files_left = 100
        episodes = sum(file.suffix != ".json" for file in server.files[:count])
        if episodes == 1:
            with pytest.raises(UsageError, match=r"If a download .*interrupted"):
                formats.read(NAME)
        else:
            assert formats.read(NAME).num_rows == 4


@pytest.mark.filterwarnings("error:.*interrupted")
def test_a_copy_without_its_metadata_is_named(server):
    (server.folder / "data" / "metadata.json").unlink()
    with pytest.raises((UsageError, UserWarning), match=r"metadata\.json.*interrupted"):
        formats.read(server.folder)
