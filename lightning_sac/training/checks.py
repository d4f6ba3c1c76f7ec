"""Telling the user of settings that cannot apply to the task, and of what was decided for them."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from lightning_sac.core.options import dotted, to_plain
from lightning_sac.errors import require
from lightning_sac.settings import RESOLVED, Settings
from lightning_sac.training.protocols import ALGORITHM, Learner, overrides

log = logging.getLogger(__name__)

MLP = "hidden blocks expansion activation final_activation norm dropout unit_norm init output_init"
GAUSSIAN = "squash log_std_bounds soft_bounds std"
FITTED_BASE = "deviations chunk played noise width blocks lr updates"


def refuse_unused_hooks(model: Learner) -> None:
    """An override of one of these would change nothing."""
    hooks = {"_critic_loss": "critic_losses", "_actor_losses": "actor_losses"}
    for name, hook in (hooks | {"_backup": "td_target", "_update": "update_networks"}).items():
        require(not hasattr(model, name), f"SAC does not call {name}. Override {hook} instead.")


def warn_of_idle_settings(model: Learner) -> None:
    """Those of a new model that describe a class or a kind of action that it does not have."""
    settings, spec = model.settings, model.agent.spec
    replaced = [
        ("actor", MLP, settings.actor.class_path),
        ("actor", GAUSSIAN, settings.actor.head),
        ("critic", MLP, settings.critic.class_path),
        ("critic", "bins", settings.critic.head),
    ]
    absent = [
        ("actor", GAUSSIAN, not spec.continuous_size),
        ("temperature", "entropy_per_dim", not spec.continuous_size),
        ("temperature", "choice_entropy", not spec.discrete_actions),
        ("encoder", "prediction", settings.encoder.prediction and model.agent.predictor is None),
    ]
    _warn_if_changed(settings, replaced, "a class of your own")
    _warn_if_changed(settings, absent, "this task")


def refuse_unfit_data(model: Learner, chosen: Mapping[str, Any]) -> None:
    """Raise if the model's base, or its lack of one, cannot learn from this run's data."""
    spec, base = model.data_source.spec, model.settings.base
    # Before now, a checkpoint that is to be resumed may not have brought its base.
    absent = [
        ("base", FITTED_BASE, not base.is_fitted),
        ("base", "scale ramp_steps", not base.is_used),
        ("base", "batched", base.saved or not base.policy),
    ]
    _warn_if_changed(model.settings, absent, "this task")
    fitted, asked = base.is_fitted, chosen.get("base", {})
    base_is_default = asked.get("kind", "auto") == "auto" and not (asked.get("chunk") or asked.get("played"))
    if spec.mode != "offline":
        remedy = "Fit on the logs without env first, and then resume that run with env."
        require(model.trained or not fitted, f"A fitted base learns only offline. {remedy}")
        require(
            model.trained or spec.rewarded, f"The data set has no rewards, so it can only be cloned. {remedy}"
        )
        return
    require(
        spec.rewarded or fitted,
        "The data set has no rewards, so it can only be cloned, and this model has no fitted base. Set "
        "read.reward, or start a run with base.kind flow.",
    )
    require(
        not (fitted and spec.rewarded and not model.agent.spec.rewarded),
        "This model was cloned from logs without rewards, so offline the rewards would change no action. To "
        "learn from them, start a new run.",
    )
    require(
        model.trained or not (fitted and spec.remembers and spec.history == 1 and base_is_default),
        "These logs look like those of a controller with memory, such as a PID: its actions depend on "
        "earlier readings, and a policy that sees only the present one would do worse. Give it a memory with "
        "history=4 (--data.history 4). To do without, choose base.kind or base.chunk yourself.",
    )


@rank_zero_only
def announce(model: Learner, chosen: Mapping[str, Any]) -> None:
    """Print each setting that the task has decided, and what may surprise about them."""
    settings, given = model.settings, dotted(chosen)
    values = dotted(to_plain(settings))
    undecided = RESOLVED | {"discount": None}
    names = [name for name, default in undecided.items() if given.get(name, default) == default]
    decided = {f"model.{name}": values[name] for name in names if values[name] != undecided[name]}
    decided.pop("model.camera.architecture", None)
    decided |= {f"data.{name}": value for name, value in model.data_source.resolved.items()}
    log.info(f"Defaults of this run: {', '.join(f'{name}={value}' for name, value in decided.items())}.")
    if settings.base.noise and model.agent.spec.history == 1 and "base.kind" in names and not model.trained:
        log.info(
            "The logged actions depend on more than the observation, so the policy's will vary as they do. "
            "If a controller with memory made the logs, give data.history."
        )
    has_code = settings.losses or settings.actor.head or any(overrides(model, name) for name in ALGORITHM)
    if settings.base.is_used and has_code:
        log.info(
            "This run has a base policy, so the actions in your code's `update` are corrections to it, while "
            "batch.action is the real action. To do without a fitted base, set base.kind to none."
        )


def _warn_if_changed(settings: Settings, groups: Iterable[tuple[str, str, Any]], what: str) -> None:
    """Each entry has a group, some of its fields, and whether those are idle."""
    values, defaults = dotted(to_plain(settings)), dotted(to_plain(Settings()))
    idle = [f"{group}.{name}" for group, names, is_idle in groups if is_idle for name in names.split()]
    if changed := [name for name in idle if values[name] != defaults[name]]:
        rank_zero_warn(f"These settings do not apply to {what}: {', '.join(changed)}.")
