"""Choosing a source's observations and decoding each of them once, into memory or into the cache."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from lightning_sac.data.episodes import last_rows
from lightning_sac.data.formats import cache, images
from lightning_sac.data.formats.checks import finite
from lightning_sac.data.formats.columns import gather
from lightning_sac.data.formats.options import TABLE_OPTIONS, ReadOptions, option
from lightning_sac.data.formats.source import Link, OpenDataset, differs_from_next_row
from lightning_sac.errors import require

QUIET_BYTES = 2**28  # less than this loads without a progress bar


def load_observations(
    source: OpenDataset,
    keys: dict[str, list[str]],
    rows: np.ndarray,
    index: np.ndarray,
    options: ReadOptions,
    keep: bool,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The observations of `rows` with the stored successors behind them, and each row's `Link`."""
    columns = {key: source.observations[key] for key in keys}
    next_observations = {
        key: source.next_observations[key] for key in columns if key in source.next_observations
    }
    compared = next_observations or source.next_observations
    if size := options.height_width:
        if all(images.height_axis(column.shape, column.dtype) is None for column in columns.values()):
            warnings.warn(
                f"No observation is a uint8 image, so {option('image_size')} is unused.", stacklevel=2
            )
        columns = {key: images.resized(column, size) for key, column in columns.items()}
        next_observations = {key: images.resized(column, size) for key, column in next_observations.items()}
    name, episode = source.metadata.source, source.episode[rows]
    nbytes = len(rows) * sum(column.row_bytes for column in columns.values())

    def links() -> np.ndarray:
        link = source.link[rows]
        inner = np.flatnonzero((link == Link.STORED) & ~last_rows(episode))
        link[inner[~differs_from_next_row(source.observations, compared, rows[inner])]] = Link.NEXT_ROW
        if len(next_observations) < len(columns):
            require(
                np.mean((link == Link.STORED) & ~source.terminated[rows]) <= 0.75,
                f"{name} has next values of only a part of the observation, and they are not the next row's. "
                f"Add the others, or give the whole name of a forecast in {option('keys')}.",
            )
            link[link == Link.STORED] = Link.UNKNOWN
        return link

    def decoded(
        key: str, link: np.ndarray, show: bool
    ) -> tuple[Iterator[np.ndarray], tuple[int, ...], np.dtype]:
        column, extra = columns[key], np.flatnonzero(link == Link.STORED)
        blocks = finite(column.blocks(rows), key, name, episode, index)
        if len(extra):
            behind = next_observations[key].blocks(rows[extra])
            blocks = chain(blocks, finite(behind, f"next {key}", name, episode[extra], index[extra]))
        total = len(rows) + len(extra)
        return _with_progress(blocks, key, total) if show else blocks, (total, *column.shape), column.dtype

    def build(folder: Path) -> None:
        link = links()
        np.save(folder / "link.npy", link)
        for number, key in enumerate(columns):
            cache.save_array(folder / f"{number}.npy", *decoded(key, link, show=True))

    if not keep or not source.files or not cache.use_files(nbytes, name, options):
        link, collect = links(), gather if keep else _discard
        return {key: collect(*decoded(key, link, show=nbytes > QUIET_BYTES)) for key in columns}, link
    identity = [
        Path(name).resolve(),
        keys,
        size,
        options.observation_after_action,
        *(getattr(options, own) for own in ("time_limit", "terminated", "truncated", *TABLE_OPTIONS)),
    ]
    arrays = cache.cached([*identity, np.unique(episode)], source.files, nbytes, options, build)
    return {key: arrays[str(number)] for number, key in enumerate(columns)}, np.array(arrays["link"])


def _discard(blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Runs the decoding and its checks, and returns zeros that take no memory."""
    for _ in blocks:
        pass
    return np.broadcast_to(np.zeros((), dtype), shape)


def _with_progress(blocks: Iterator[np.ndarray], key: str, total: int) -> Iterator[np.ndarray]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task(f"Decoding {key}", total=total)
        for block in blocks:
            yield block
            progress.advance(task, len(block))
