"""Giving each run an output folder that no other run writes to."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import Trainer

from lightning_sac.errors import UsageError
from lightning_sac.utils import remote

LOCK = ".lock"


def run_folder(trainer: Trainer) -> str:
    """`SAVE_DIR/NAME/VERSION` of the first logger. `trainer.log_dir` is one folder for all runs of some."""
    if not trainer.loggers:
        return remote.absolute(trainer.default_root_dir)
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    save_dir = remote.absolute(logger.save_dir or trainer.default_root_dir)
    return remote.join(save_dir, *filter(None, (str(logger.name), version)))


def output_folder(trainer: Trainer, name: str, chosen: str | None) -> str:
    """The one that the user has `chosen`, or else `name` in the run's folder."""
    return remote.absolute(chosen) if chosen else remote.join(run_folder(trainer), name)


class FolderClaim:
    """Holds a lock on a local folder. The system lifts it however the process ends."""

    _lock: Any = None

    def take(self, wanted: str, is_free: Callable[[str], bool], numbered: bool = True) -> str:
        """`wanted` if it is free and no live run holds it, or else the first `numbered` one: `wanted-v1`."""
        self.release()
        others = (f"{wanted}-v{number}" for number in itertools.count(1)) if numbered else ()
        for folder in itertools.chain([wanted], others):
            # The second look is for a run that finished between the first and the lock.
            if is_free(folder) and self._hold(folder) and is_free(folder):
                return folder
        raise UsageError(
            f"{wanted} already holds the checkpoints of another run, or later ones of this run. Give this "
            f"one another dirpath, empty that folder, or resume {remote.join(wanted, 'last.ckpt')}."
        )

    def release(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                os.unlink(self._lock.lock_file)
            self._lock.release()
        self._lock = None

    def _hold(self, folder: str) -> bool:
        self.release()
        if remote.is_url(folder):
            return True
        os.makedirs(folder, exist_ok=True)
        lock = FileLock(os.path.join(folder, LOCK), timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except NotImplementedError:  # Some cluster file systems have no locks.
            return True
        self._lock = lock
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {"_lock": None}
