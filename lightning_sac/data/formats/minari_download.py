"""Minari's folder of data sets, and downloads that appear in it whole or not at all."""

import os
from pathlib import Path

from lightning_sac.errors import import_extra, require
from lightning_sac.utils.files import PARTIAL_SUFFIX, remove
from lightning_sac.utils.hub import not_found

ROOT_VARIABLE = "MINARI_DATASETS_PATH"
EPISODE_FILES = ("main_data.hdf5", "*/part-0.arrow", "*/part-0.parquet")


def minari_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or Path.home() / ".minari" / "datasets")


def find_local(dataset_id: str) -> Path | None:
    """None if no episode of it is here. Its reader says so if only some are."""
    folder = minari_root() / dataset_id
    return folder if any(path for name in EPISODE_FILES for path in (folder / "data").glob(name)) else None


def download(dataset_id: str) -> Path:
    """Minari writes file by file, so it is given a hidden folder to write into."""
    from unittest.mock import patch

    from filelock import FileLock

    minari = import_extra("minari", "minari")
    root, name = minari_root(), dataset_id.replace("/", ".")
    staging, target = root / f".{name}{PARTIAL_SUFFIX}", root / dataset_id
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f".{name}.lock"):  # Of the ranks of a run, one downloads and the others wait.
        if find_local(dataset_id):
            return target
        remove(staging)  # A killed process left it.
        try:
            with patch.dict(os.environ, {ROOT_VARIABLE: str(staging)}):
                try:
                    minari.download_dataset(dataset_id)
                except Exception as error:
                    raise not_found("data set", dataset_id, "Minari's server", error) from error
                require(
                    find_local(dataset_id), f"The download of {dataset_id} brought no episode. Try again."
                )
            _move(dataset_id, staging, root)
        finally:
            remove(staging)
    return target


def _move(dataset_id: str, staging: Path, root: Path) -> None:
    """The notes on the data set and its namespaces come first, and then all episodes in one step."""
    folder = Path(dataset_id)
    (root / folder).mkdir(parents=True, exist_ok=True)
    for level in (folder, *folder.parents):
        for path in (staging / level).iterdir():
            if path.is_file() and not (root / level / path.name).exists():
                path.rename(root / level / path.name)
    remove(root / folder / "data")  # It holds no episode.
    (staging / folder / "data").rename(root / folder / "data")
