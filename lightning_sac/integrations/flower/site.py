"""A site's side. Flower starts a new process for each message, so a site keeps nothing between rounds."""

import tempfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import lightning
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback

from lightning_sac.core.batch import Batch, RewardSummary
from lightning_sac.core.config_text import read_options, untyped
from lightning_sac.core.options import merge
from lightning_sac.data.clients.joining import require_same_order
from lightning_sac.data.replay.transforms import BatchTransform
from lightning_sac.datamodule import ReplayDataModule
from lightning_sac.errors import require
from lightning_sac.export.checkpoint import Header, read_checkpoint
from lightning_sac.integrations.flower.averaging import shared_part
from lightning_sac.integrations.flower.messages import alias_of
from lightning_sac.module import SAC
from lightning_sac.training.stored_data import action_arguments
from lightning_sac.utils.private import with_private
from lightning_sac.utils.remote import is_url

NODE_KEYS = ("dataset", "name", "data")


class AgreedRewards(BatchTransform):
    """All sites scale their rewards alike, or their critics would predict in different units."""

    def __init__(self, summary: list[float]) -> None:
        self.summary = summary

    def __call__(self, batch: Batch, generator: torch.Generator) -> Batch:
        return batch._replace(rewards_seen=RewardSummary(*self.summary))


@dataclass(frozen=True)
class Site:
    """`arguments` are its own for the data module."""

    name: str
    arguments: dict[str, Any]
    model: Callable[..., SAC]
    data: Callable[..., ReplayDataModule]

    @staticmethod
    def of(
        node: Mapping[str, Any], model: Callable[..., SAC], data: Callable[..., ReplayDataModule]
    ) -> "Site":
        """From a SuperNode's --node-config."""
        unknown = sorted(node.keys() - {*NODE_KEYS})
        require(not unknown, f"--node-config takes {', '.join(NODE_KEYS)}, and not {', '.join(unknown)}.")
        arguments = {"dataset": node["dataset"]} if "dataset" in node else {}
        if "data" in node:
            own = untyped(read_options(Path(node["data"]).read_text(encoding="utf-8"), node["data"]))
            arguments = merge(own, arguments)
        require("dataset" in arguments, "Start the SuperNode with --node-config 'dataset=\"PATH\"'.")
        source = str(arguments["dataset"])  # A URL may have a credential before or after its path.
        name = str(node.get("name") or Path(urlsplit(source).path if is_url(source) else source).stem)
        return Site(name, arguments, model, data)

    def describe(self) -> dict[str, Any]:
        """Shapes, and statistics over all training rows."""
        data = self._data()
        data.setup("fit")
        data.teardown()
        assert data._offline is not None
        return {
            "spec": data.spec,
            "columns": data._offline.columns,
            "rewards": list(data._offline.reward_summary(self.model().settings.discount)),
        }

    def train(self, order: dict[str, Any], shared: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Go on from the `shared` checkpoint until it has had `order["steps"]` updates."""
        model, data = self._begin(order, shared)

        def check_columns(*_: Any) -> None:
            assert data._offline is not None
            require_same_order({"the fleet": order["columns"], "this site": data._offline.columns})

        trainer = _quiet_trainer(order["steps"], LambdaCallback(on_fit_start=check_columns))
        with tempfile.TemporaryDirectory() as folder:
            torch.save(shared, path := Path(folder, "round.ckpt"))
            trainer.fit(model, datamodule=data, ckpt_path=path if "global_step" in shared else None)
            trainer.save_checkpoint(path, weights_only=False)
            update = shared_part(read_checkpoint(path))
        losses = {name: float(value) for name, value in model.last_metrics.items() if name.endswith("_loss")}
        return {"rows": data.spec.logged_rows, "losses": losses}, update

    def _begin(self, order: dict[str, Any], shared: dict[str, Any]) -> tuple[SAC, ReplayDataModule]:
        lightning.seed_everything(
            zlib.crc32(f"{order['seed']} {order['steps']} {self.name}".encode()), verbose=False
        )
        spec = Header.of(shared["state_dict"]).spec
        agreed = action_arguments(spec)
        if spec.clients:
            agreed |= {"personal": spec.clients, "dataset": {alias_of(self.name): self.arguments["dataset"]}}
        data = self._data(**agreed)
        data.transforms.append(AgreedRewards(order["rewards"]))
        model = self.model()
        model.load_state_dict(shared["state_dict"])
        return model, data

    def _data(self, **agreed: Any) -> ReplayDataModule:
        common = with_private(getattr(self.data, "keywords", {}))
        # A site need not have the simulator.
        data = self.data(**merge(common, self.arguments) | agreed | {"eval_env": None})
        require(not data.collects_steps, "Sites learn from their logs. Leave out env.")
        require(
            not (data.personal and data.index_dir),
            "With personal, a site is one client. Leave out index_dir.",
        )
        return data


def _quiet_trainer(steps: int, callback: Callback) -> lightning.Trainer:
    """On one device. It shows and writes nothing."""
    off: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return lightning.Trainer(
        max_steps=steps, devices=1, limit_val_batches=0, num_sanity_val_steps=0, callbacks=callback, **off
    )
