"""A rank that waits, as it would in an NCCL collective, while its peer dies or ends well."""

import multiprocessing
import os
import time
from types import SimpleNamespace

import pytest
import torch

from lightning_sac.callbacks import ranks as peers


def rank(number, store, dies):
    peers.GRACE = 0.1
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=number, world_size=3)
    strategy, watch = SimpleNamespace(root_device=torch.device("cuda")), peers.PeerWatch()
    watch.on_train_start(
        trainer := SimpleNamespace(strategy=strategy, global_rank=number, world_size=3), None
    )
    torch.distributed.barrier()
    if dies and number == 1:
        os._exit(9)
    time.sleep(600 if dies else 0.5 * number)
    watch.on_fit_end(trainer, None)
    os._exit(0)


@pytest.mark.parametrize(("dies", "statuses"), [(True, [1, 9, 1]), (False, [0, 0, 0])])
def test_all_ranks_end_if_one_dies_and_only_then(dies, statuses, tmp_path):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=rank, args=(n, tmp_path / "store", dies), daemon=True) for n in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == statuses
