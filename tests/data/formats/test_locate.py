import huggingface_hub
import minari
import pytest

from lightning_sac.data import formats
from lightning_sac.data.formats.locate import minari_root
from lightning_sac.errors import UsageError
from tests.data.formats import builders

SMALL = builders.recording(["n n e!"])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, which has one data set and records what is asked of it."""
    requests = []

    def snapshot_download(repo_id, repo_type, revision):
        requests.append((repo_id, repo_type, revision))
        if repo_id != "lab/pick":
            raise OSError("404 Repository Not Found")
        return str(builders.lerobot(tmp_path / "snapshot"))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return requests


@pytest.mark.parametrize(
    ("name", "revision"),
    [("lab/pick", None), ("hf://lab/pick", None), ("hf://datasets/lab/pick@v2.1", "v2.1")],
)
def test_a_hub_id(hub, name, revision):
    assert formats.read(name).num_rows == 12
    assert hub == [("lab/pick", "dataset", revision)]


def test_an_id_that_the_hub_lacks(hub):
    with pytest.raises(UsageError, match=r"no data set at lab/typo.*404"):
        formats.read("lab/typo")


def test_local_data_and_mistyped_paths_never_reach_the_hub(hub, tmp_path):
    formats.write(SMALL, tmp_path / "lab" / "pick")
    formats.write(SMALL, tmp_path / "HF_LEROBOT_HOME" / "me" / "recorded", "lerobot")
    formats.write(SMALL, minari_root() / "door" / "human-v2", "minari")
    for name in ("lab/pick", "me/recorded", "door/human-v2"):
        assert formats.read(name).num_rows == 3
    for name in ("lab/typo", "logs/run.h5", "./a/b", "typo", str(tmp_path / "a"), tmp_path / "a"):
        with pytest.raises(UsageError, match="There is no data set at"):
            formats.read(name)
    assert not hub


def test_a_minari_id_is_downloaded_by_minari(monkeypatch):
    monkeypatch.setattr(
        minari, "download_dataset", lambda name: formats.write(SMALL, minari_root() / name, "minari")
    )
    assert formats.read("D4RL/door/human-v2").num_rows == 3


def test_any_level_of_a_minari_root_will_do_while_it_holds_one_data_set(tmp_path):
    formats.write(SMALL, tmp_path / "root/D4RL/door/human-v2", "minari")
    file = tmp_path / "root/D4RL/door/human-v2/data/main_data.hdf5"
    for path in (file, *file.parents[:5]):
        assert formats.read(path).metadata.format == "minari"
    formats.write(SMALL, tmp_path / "root/other.h5")
    with pytest.raises(UsageError, match=r"several data sets: .*D4RL.door.human-v2, .*other.h5"):
        formats.read(tmp_path / "root")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("set.h5", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("set.bin", "a,b\n", "unknown format"),
        (".set.1234.partial", "", "interrupted write"),
    ],
)
def test_files_that_are_no_data_set(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        formats.read(tmp_path / name)
