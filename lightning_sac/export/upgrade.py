"""Bringing the files of earlier releases up to the current version, once, as they are read.

Each version has one function. It changes plain values in place, so that the model acts and trains on as it
did. A setting that it does not fill in gets its default.
"""

import os
import zlib
from typing import Any

from lightning_sac.core.config_text import untyped
from lightning_sac.core.options import dotted, merge, to_plain
from lightning_sac.errors import require

VERSION = 4
"""Of checkpoints and model folders."""
Values = dict[str, Any]


def upgrade(header: Values, checkpoint: Values) -> None:
    """`header` describes a model. `checkpoint` is empty for a model folder or for weights alone."""
    require(
        header["version"] <= VERSION,
        f"This model has format version {header['version']}, and this release reads up to {VERSION}. Upgrade "
        "lightning-sac.",
    )
    if _is_before_version_4(header["settings"]):
        header["version"] = min(header["version"], 3)
    for version in range(header["version"], VERSION):
        UPGRADES[version](header, checkpoint)
    header["version"] = VERSION


def upgrade_config(values: Values) -> Values:
    """The options in a run's `config.yaml`. Those of any other config come back as they are."""
    settings = values.get("model")
    if not isinstance(settings, dict) or not _is_before_version_4(settings):
        return values
    settings = dict(settings)
    _replace_fast(settings)
    if not _has_default_rates(settings):
        _keep_rates_constant(settings)
    return values | {"model": settings}


def _from_version_1(header: Values, checkpoint: Values) -> None:
    """It had a target encoder, no offline losses and no interventions."""
    offline = {"cloning": 0.0, "adaptive": False, "fade_steps": 10_000, "online_rate": 1.0}
    header["settings"] = merge({"encoder": {"target": True}, "offline": offline}, header["settings"])
    for online in _online_states(checkpoint):
        online.setdefault("interventions", [])


def _from_version_2(header: Values, checkpoint: Values) -> None:
    """Its optimizers were Adam, and took `lr` and `betas` from the settings on every resume."""
    optimizers = list(checkpoint.get("optimizer_states", ()))
    for rank in _run_states(checkpoint):
        optimizers += rank.get("federation", {}).get("optimizers", ())
        rank.setdefault("rewards", [])
    for optimizer in optimizers:
        for group in optimizer["param_groups"]:
            group["configured"] = to_plain(group) | {"lr": None, "betas": None, "class": "Adam"}
    for rank in _data_states(checkpoint):
        rank.setdefault("sampler", (None, {}))


def _from_version_3(header: Values, checkpoint: Values) -> None:
    """It had `fast`, took no action mask from `info`, and lowered only the default rates of online runs."""
    settings = header["settings"]
    _replace_fast(settings)
    _replace_fast(checkpoint.get("hyper_parameters", {}))
    settings["actor"].setdefault("warm_up_hold", 1)
    is_online = header["spec"]["mode"] == "online"
    if not (is_online and _has_default_rates(settings) and _has_default_optimizers(checkpoint)):
        _keep_rates_constant(settings)
    if settings.setdefault("base", {"kind": "none"})["kind"] in ("gaussian", "flow"):
        settings["base"].setdefault("noise", 0.0)
    checkpoint.get("datamodule_hyper_parameters", {}).get("gym", {}).setdefault("masks", False)
    for rank in _run_states(checkpoint):
        rank.setdefault("compiled", {})
    for rank in _data_states(checkpoint):
        rank.setdefault("relabels", False)
    for state in _module_states(checkpoint):
        if rows := state.get("provenance"):  # Row numbers are a tensor of compressed bytes.
            rows.setdefault("held_out", rows["trained"].new_tensor(list(zlib.compress(b""))))
    for online in _online_states(checkpoint):
        online.setdefault("recency", 0.0)
        for segment in (*online["segments"], *online["interventions"]):
            segment.setdefault("name", os.path.basename(segment["path"]))
        kept = ("running", "count", "mean", "squares", "peak", "lowest", "highest", "sizes")
        rewards = {"sizes": {"counts": {}}} | online["rewards"]
        online["rewards"] = {name: rewards[name] for name in kept}


UPGRADES = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}


def _is_before_version_4(settings: Values) -> bool:
    return "fast" in settings


def _replace_fast(settings: Values) -> None:
    if not untyped(settings.pop("fast", True)):
        settings["backend"] = "eager"


def _keep_rates_constant(settings: Values) -> None:
    if dotted(settings).get("schedule.updates") == "auto":
        settings["schedule"] = settings["schedule"] | {"updates": None}


def _has_default_rates(settings: Values) -> bool:
    networks = [untyped(settings.get(name)) for name in ("actor", "critic")]
    given = [network for network in networks if isinstance(network, dict)]
    return all(network.get("lr", 0.002) == 0.002 and not network.get("optimizer") for network in given)


def _has_default_optimizers(checkpoint: Values) -> bool:
    """Whether `configure_optimizers` was ours. No file says so, but the optimizers' states show it."""
    if "optimizer_states" not in checkpoint:
        return True
    groups = [optimizer["param_groups"][0] for optimizer in checkpoint["optimizer_states"]]
    if checkpoint["global_step"] > 15_001:  # The default rates have begun to fall by then.
        return any(group.get("schedule", (None, 1))[1] != 1 for group in groups)
    default = {"class": "Adam", "fused": True, "lr": 0.002, "eps": 1e-8, "weight_decay": 0}
    are_default = all(default.items() <= group["configured"].items() for group in groups)
    return are_default and len(groups) == 2 and not checkpoint["lr_schedulers"]


def _run_states(checkpoint: Values) -> list[Values]:
    return checkpoint.get("run", {}).get("ranks", [])


def _module_states(checkpoint: Values) -> list[Values]:
    """The data module's. It lies under the name of its class, which may be any subclass."""
    states = [value for name, value in checkpoint.items() if name != "run" and isinstance(value, dict)]
    return [state for state in states if isinstance(state.get("ranks"), list)]


def _data_states(checkpoint: Values) -> list[Values]:
    """Each rank's part of it."""
    ranks = [rank for state in _module_states(checkpoint) for rank in state["ranks"]]
    return [rank for rank in ranks if isinstance(rank, dict) and "rng" in rank]


def _online_states(checkpoint: Values) -> list[Values]:
    return [rank["online"] for rank in _data_states(checkpoint) if "online" in rank]
