"""Observations that do not fit in memory: decoded once into .npy files, and memory-mapped from then on."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from lightning_sac.data.formats.options import ReadOptions, option
from lightning_sac.data.formats.parsing import reading
from lightning_sac.errors import UsageError
from lightning_sac.utils.files import atomic_write, cache_folder, remove

VERSION = 3  # part of each entry's name; raise it when the same source would decode differently


def available_memory() -> float:
    """The bytes that can still be allocated, within a container's limit if there is one."""
    import psutil

    free = float(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def use_files(nbytes: int, source: str, options: ReadOptions) -> bool:
    """Whether observations of this size are to be memory-mapped."""
    if options.cache is None:
        return nbytes > available_memory() / 2
    if not options.cache and nbytes > available_memory():
        raise UsageError(
            f"The observations of {source} take {nbytes / 1e9:.1f} GB, and {available_memory() / 1e9:.1f} GB "
            f"of memory is free. Set {option('cache')} to true, or lower {option('image_size')}."
        )
    return options.cache


def save_array(path: Path, blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Write a .npy file in blocks. Unlike writing to a memory map, this gets an error from a full disk."""
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)


def map_array(path: Path) -> np.ndarray:
    """Open a .npy file. NumPy checks the declared shape against the file's size, and maps no pickles."""
    with reading(path):
        return np.lib.format.open_memmap(path, mode="r")


def cached(
    identity: Iterable[object],
    files: list[Path],
    nbytes: int,
    options: ReadOptions,
    build: Callable[[Path], None],
) -> dict[str, np.ndarray]:
    """The arrays that `build` writes into a folder, by file stem. It runs only if `files` have changed."""
    from filelock import FileLock

    root = Path(options.cache_dir).expanduser() if options.cache_dir else cache_folder()
    name = _digest([VERSION, *identity])
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    folder = root / f"{name}-{_digest(stamps)}"
    remedy = f"Choose another folder with {option('cache_dir')}, or lower {option('image_size')}."
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):  # of the ranks of a run, one decodes and the others wait
            if folder.is_dir():
                with suppress(UsageError):
                    return _map_folder(folder)
            for stale in (*root.glob(f"{name}-*"), *root.glob(f".{name}-*")):
                remove(stale)
            if (free := shutil.disk_usage(root).free) < nbytes:
                raise UsageError(
                    f"The cache needs {nbytes / 1e9:.1f} GB, and {root} has {free / 1e9:.1f}. {remedy}"
                )
            with atomic_write(folder) as partial:
                partial.mkdir()
                build(partial)
                (partial / "contents.txt").write_text("\n".join(file.stem for file in partial.glob("*.npy")))
            return _map_folder(folder)
    except OSError as error:
        raise UsageError(f"The cache in {root} cannot be written ({error}). {remedy}") from error


def _map_folder(folder: Path) -> dict[str, np.ndarray]:
    with reading(folder):
        stems = (folder / "contents.txt").read_text().split()
    return {stem: map_array(folder / f"{stem}.npy") for stem in stems}


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()[:16]
