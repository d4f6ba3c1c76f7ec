"""From what the user typed to a local data set and its format."""

import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from lightning_sac.data.formats import minari_download
from lightning_sac.data.formats.minari_download import minari_root
from lightning_sac.data.formats.parsing import listing, reading
from lightning_sac.errors import UsageError
from lightning_sac.utils.files import PARTIAL_SUFFIX
from lightning_sac.utils.hub import HUB_ID, download, may_be_remote

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
FILE_SUFFIXES = (*HDF5_SUFFIXES, ".npz", ".zarr.zip")
MINARI_FILES = ("main_data.hdf5", "0/part-0.arrow", "0/part-0.parquet")
# Minari's own loader takes the inner data folder, so people pass that as well as the one around it.
FOLDER_MARKERS = {"replay.json": "replay", "meta/info.json": "lerobot"} | {
    folder + file: "minari" for folder in ("data/", "") for file in MINARI_FILES
}
EPISODE_ENDS = "meta/episode_ends"
ZARR_MARKERS = (f"{EPISODE_ENDS}/.zarray", f"{EPISODE_ENDS}/zarr.json")
FOLDER_MARKERS |= dict.fromkeys(ZARR_MARKERS, "zarr")
KNOWN = (
    "LeRobotDataset, Minari and zarr folders, flat HDF5, NPZ and robomimic files, and saved replay buffers"
)
SEARCH_DEPTH, SEARCH_ENTRIES = 4, 5000
MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def locate(source: str | Path) -> tuple[Path, str]:
    """The data set's path and format. Only a name that is nothing local is looked for on the network."""
    path = Path(source).expanduser()
    with reading(path):
        if not path.exists():
            path = _fetch(source)
        if path.name.endswith(PARTIAL_SUFFIX):
            raise UsageError(f"{path} is what an interrupted write left behind. Delete it and write again.")
        if path.is_dir() and not folder_format(path):
            path = _only_data_set(path)
        if format := folder_format(path):
            return path, format
        format = _file_format(path)
        return path.parent if format == "minari" else path, format


def folder_format(path: Path) -> str | None:
    return next((format for marker, format in FOLDER_MARKERS.items() if (path / marker).is_file()), None)


def zarr_root(files: Iterable[str]) -> str | None:
    """The folder that holds the zarr group among these files of an archive, with its slash."""
    return next(
        (file.removesuffix(end) for file in files for end in ZARR_MARKERS if file.endswith(end)), None
    )


def is_data_set(folder: Path) -> bool:
    """A stricter test than `folder_format`, for a folder that is about to be deleted."""
    format = folder_format(folder)
    if format == "replay":
        return (folder / "successor.npy").is_file()
    if format == "lerobot":
        return b"codebase_version" in (folder / "meta" / "info.json").read_bytes()
    return format is not None and any((folder / inner / "metadata.json").is_file() for inner in ("data", ""))


def _lerobot_root() -> Path:
    hub = Path(os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or hub / "lerobot").expanduser()


def _file_format(path: Path) -> str:
    import h5py

    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return "npz" if zarr_root(archive.namelist()) is None else "zarr"
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if path.name == MINARI_FILES[0] and "episode_0" in file:
                return "minari"
            return (
                "robomimic" if isinstance(file.get("data"), h5py.Group) and "actions" not in file else "hdf5"
            )
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer and not the data. Run `git lfs pull`.")
    raise UsageError(f"{path} is empty, damaged or in an unknown format. These can be read: {KNOWN}.")


def _only_data_set(folder: Path) -> Path:
    """The one data set below a folder, such as a Minari root or a Hub repository with one file."""
    level, found = [folder], []
    for _ in range(SEARCH_DEPTH):
        entries = [path for parent in level for path in sorted(parent.glob("[!.]*"))][:SEARCH_ENTRIES]
        found += [
            path for path in entries if path.name.lower().endswith(FILE_SUFFIXES) or folder_format(path)
        ]
        level = [
            path for path in entries if path.is_dir() and not folder_format(path) and path.name != "meta"
        ]
    if len(found) > 1:
        names = listing((path.relative_to(folder) for path in found), 10)
        raise UsageError(f"{folder} holds several data sets: {names}. Give the path of one.")
    if not found and any((folder / inner / "metadata.json").is_file() for inner in ("data", "")):
        raise UsageError(
            f"{folder} has a metadata.json as Minari writes it, but no first episode, so it is not a data "
            "set or an incomplete one. If a download was interrupted, delete it and download it again."
        )
    if not found and (folder / EPISODE_ENDS).is_dir():
        raise UsageError(f"{folder} lacks zarr's hidden files, such as .zarray. Copy it again with them.")
    if not found:
        raise UsageError(
            f"{folder} is not a data set: it has none of {listing(FOLDER_MARKERS, 3)}. These can be read: "
            f"{KNOWN}."
        )
    return found[0]


def _fetch(source: str | Path) -> Path:
    name = source.as_posix() if isinstance(source, Path) else source
    hub, minari = HUB_ID.fullmatch(name), MINARI_ID.fullmatch(name)
    if minari and (local := minari_download.find_local(name)):
        return local
    for matches, root in ((minari, minari_root()), (hub, _lerobot_root())):
        if matches and folder_format(root / name):
            return root / name
    if may_be_remote(source, FILE_SUFFIXES):
        if hub:
            return download(hub, "data set", repo_type="dataset")
        if minari and "/" in name:
            return minari_download.download(name)
    raise UsageError(
        f"There is no data set at {source}. Give a path, a Minari id (looked for in {minari_root()}) or a "
        "Hugging Face data set id such as hf://owner/name."
    )
