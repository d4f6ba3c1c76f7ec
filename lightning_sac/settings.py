"""The learner's settings. Wherever a group is expected, a dict of some of its fields will do."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_sac.core.options import dotted, to_plain
from lightning_sac.core.parts import describe_part
from lightning_sac.core.spec import DataSpec, state_keys
from lightning_sac.errors import require

Activation = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "mish", "tanh", "sigmoid", "identity"]
Normalization = Literal["auto", "mean_std", "min_max", "running", "none"]
BackendName = Literal["auto", "eager", "compiled", "cpu_kernels", "cuda_graph"]

PART_SETTINGS = ("head", "optimizer")
ADAPTIVE_CLONING, BASE_CLONING = 0.07, 0.5
FADE_STEPS, UPDATES_PER_CHUNK = 10_000, 1.6
SHORT_EPISODE = 100
"""Single steps carry a reward through so many soon enough, without the bias of an older policy's actions."""
BASE_SIZES = {"gaussian": (128, 1), "flow": (192, 3)}
"""The width and the blocks of a fitted base."""


@dataclass(frozen=True)
class NetworkSettings:
    """What the actor and the critic have in common.

    Args:
        hidden: The width of each hidden layer.
        blocks: Residual blocks after the hidden layers, as wide as the last. An RMS norm follows them.
        expansion: How many times wider a block is inside.
        activation: The hidden layers' activation.
        final_activation: Another activation for the last hidden layer; `identity` for none.
        norm: Normalisation before each activation. `batch` also normalises the input.
        dropout: The dropout rate after each hidden linear layer.
        unit_norm: Scale each hidden unit's weights back to length 1 after every update.
        init: Hidden weights start orthogonal, or with Xavier or Kaiming as suits the activation.
        output_init: Output weights start uniform within this bound. None treats them as hidden ones.
        lr: The learning rate.
        betas: Adam's decay rates.
        gradient_clip: The largest gradient norm.
        class_path: Your own `nn.Module` in place of the MLP, built as `cls(inputs, outputs, **init_args)`.
        init_args: Its further arguments.
        head: Your own `ActionHead` or `CriticHead`, which gives the network's outputs their meaning.
        optimizer: Another optimizer than Adam: a class, or a dict of `class_path` and `init_args`.
    """

    hidden: tuple[int, ...] = (128, 128)
    blocks: int = 0
    expansion: int = 4
    activation: Activation = "relu"
    final_activation: Activation | None = None
    norm: Literal["batch", "layer", "none"] = "batch"
    dropout: float = 0.0
    unit_norm: bool = True
    init: Literal["orthogonal", "activation"] = "orthogonal"
    output_init: float | None = 3e-3
    lr: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    gradient_clip: float | None = None
    class_path: str | type | None = field(default=None, kw_only=True)
    init_args: dict[str, Any] = field(default_factory=dict, kw_only=True)
    head: dict[str, Any] | str | type | None = field(default=None, kw_only=True)
    optimizer: dict[str, Any] | str | type | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in PART_SETTINGS:
            if (part := getattr(self, name)) is not None:
                object.__setattr__(self, name, describe_part(part))
        require(self.class_path or not self.init_args, "init_args needs a class_path.")
        widths = isinstance(self.hidden, list | tuple) and all(width > 0 for width in self.hidden)
        require(widths, f"hidden must be a list of positive widths, not {self.hidden}.")
        require(
            self.blocks >= 0 and self.expansion >= 1, "blocks must be 0 or more, and expansion 1 or more."
        )
        require(
            self.hidden or not self.blocks, "blocks take their width from the last hidden layer: give one."
        )
        require(0 <= self.dropout < 1, f"dropout must be in [0, 1), not {self.dropout}.")
        require(self.lr >= 0, f"lr cannot be negative: {self.lr}.")
        require(all(0 <= beta < 1 for beta in self.betas), f"betas must be in [0, 1), not {self.betas}.")
        require(self.gradient_clip is None or self.gradient_clip > 0, "gradient_clip must be positive.")


@dataclass(frozen=True)
class ActorSettings(NetworkSettings):
    """The Gaussian policy.

    Args:
        hidden: The width of each hidden layer.
        squash: Pass actions through tanh. Without it they are clipped on the way to the environment.
        log_std_bounds: The range of the log standard deviation.
        soft_bounds: Keep to that range through tanh, not by clamping. None follows `squash`.
        std: A fixed standard deviation. None learns it.
        delay: Update the actor and the temperature on every so many critic updates.
        noise_hold: While exploring, keep each noise vector for a random number of steps up to this.
            None is 8 on a task with goals, and else 1.
        q_reduction: Follow the minimum or the mean of the critics. `auto` is the mean where the actions are
            all discrete and there is no data set.
    """

    hidden: tuple[int, ...] = (64, 64)
    squash: bool = True
    log_std_bounds: tuple[float, float] = (-5.0, 2.0)
    soft_bounds: bool | None = None
    std: float | None = None
    delay: int = 2
    noise_hold: int | None = None
    q_reduction: Literal["auto", "min", "mean"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.log_std_bounds[0] < self.log_std_bounds[1], "log_std_bounds must be [low, high].")
        require(self.std is None or self.std > 0, f"std must be positive, not {self.std}.")
        require(
            self.noise_hold is None or 1 <= self.noise_hold <= 10**6,
            f"noise_hold must be 1 to a million, not {self.noise_hold}.",
        )
        require(self.delay >= 1, f"delay must be at least 1, not {self.delay}.")

    @property
    def bounds_are_soft(self) -> bool:
        return self.squash if self.soft_bounds is None else self.soft_bounds


@dataclass(frozen=True)
class CriticSettings(NetworkSettings):
    """The ensemble of Q-functions.

    Args:
        num_critics: The size of the ensemble.
        target_subset: Take the target's minimum over so many random critics. None takes all. `auto` takes
            one where the actions are all discrete and there is no data set, and else all.
        entropy_backup: Include the entropy bonus in the target. None is true unless the task has goals.
        tau: The Polyak rate of the target networks. At 1 they equal the critics.
        bins: Predict a distribution over so many values. None predicts one value, by squared error.
        support: The bins span from minus this to plus this, in scaled rewards.
        scale_rewards: Divide rewards by the running size of the return.
    """

    num_critics: int = 2
    target_subset: int | Literal["auto"] | None = "auto"
    entropy_backup: bool | None = None
    tau: float = 0.02
    bins: int | None = 51
    support: float = 5.0
    scale_rewards: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.num_critics >= 1, f"num_critics must be at least 1, not {self.num_critics}.")
        require(
            self.target_subset in (None, "auto", *range(1, self.num_critics + 1)),
            f"target_subset must be between 1 and num_critics ({self.num_critics}).",
        )
        require(0 < self.tau <= 1, f"tau must be in (0, 1], not {self.tau}.")
        require(self.bins is None or self.bins >= 2, f"bins must be at least 2, or null, not {self.bins}.")
        require(self.support > 0, f"support must be positive, not {self.support}.")


@dataclass(frozen=True)
class TemperatureSettings:
    """The weight of the entropy bonus.

    Args:
        initial: Its first value.
        learn: Adjust it so that the entropy meets the target.
        target_entropy: The target in nats. None takes `entropy_per_dim` for each continuous dimension. If
            all actions are discrete, it is the target of the choices.
        entropy_per_dim: See `target_entropy`.
        lr: Adam's learning rate.
        choice_entropy: The target of discrete choices, as a part of the largest entropy that they can have.
    """

    initial: float = 0.01
    learn: bool = True
    target_entropy: float | None = None
    entropy_per_dim: float = -0.5
    lr: float = 2e-3
    choice_entropy: float = 0.3

    def __post_init__(self) -> None:
        require(0 <= self.choice_entropy < 1, f"choice_entropy must be in [0, 1), not {self.choice_entropy}.")
        require(self.initial > 0, f"initial must be positive, not {self.initial}.")
        require(self.lr >= 0, f"lr cannot be negative: {self.lr}.")


@dataclass(frozen=True)
class EncoderSettings:
    """From observations to one vector.

    Args:
        latent: The size of each key's latent vector, and of their joint projection.
        channels: The channels of each convolution.
        shared: One encoder for actor and critic, trained by the critic only. None is true unless there
            are privileged keys.
        target: The target critics have their own copy of it. None is true unless there are cameras.
        encode_states: Encode even if there are only state vectors, which else go straight to the MLPs.
        class_path: Your own `nn.Module` for the whole observation, built as `cls(features, **init_args)`.
        init_args: Its further arguments.
        parts: Your own modules for some keys, each a dict of `keys`, `class_path` and `init_args`.
        prediction: The weight of a loss under which the actor's encoder predicts the privileged vectors.
    """

    latent: int = 64
    channels: int = 32
    shared: bool | None = None
    encode_states: bool = False
    class_path: str | type | None = None
    init_args: dict[str, Any] = field(default_factory=dict)
    parts: list[dict[str, Any]] = field(default_factory=list)
    target: bool | None = None
    prediction: float = 1.0

    def __post_init__(self) -> None:
        require(self.latent > 1 and self.channels > 0, "latent must be above 1 and channels positive.")
        require(self.prediction >= 0, f"prediction cannot be negative: {self.prediction}.")
        for part in self.parts:
            known = {"keys", "class_path"} <= set(part) <= {"keys", "class_path", "init_args"}
            require(known, f"a part has keys, class_path and optionally init_args, not {list(part)}.")


@dataclass(frozen=True)
class CameraSettings:
    """How images are treated.

    Args:
        shift: Shift each training image at random by up to so many pixels, repeating its edges.
        backbone: A pretrained network in place of the convolutions: a Hugging Face id or a folder.
        frozen: Keep the backbone's weights, and compute each stored frame's features only once.
        lr: Adam's learning rate for a backbone that is not frozen.
        architecture: The backbone's description, as JSON. It is filled in, so that loading needs no download.
    """

    shift: int = 0
    backbone: str | None = None
    frozen: bool = True
    lr: float = 3e-5
    architecture: str | None = None

    def __post_init__(self) -> None:
        require(self.shift >= 0 and self.lr >= 0, "shift and lr cannot be negative.")
        require(
            not (self.shift and self.backbone and self.frozen),
            "a frozen backbone sees each frame once, so frames cannot be shifted. Set shift to 0, or frozen "
            "to false.",
        )


@dataclass(frozen=True)
class OfflineSettings:
    """The losses that keep the policy near the logged actions.

    Args:
        cloning: The weight of the squared distance to the data's actions, relative to the size of Q.
            0 is plain SAC. None is 0.07 if `adaptive`, and else 0.
        adaptive: Clone less the more the logged actions vary. None is true with a data set alone,
            unless `cloning` or `cql` is given.
        cql: The weight of a penalty on the values of other actions than the data's.
        cql_actions: How many of those come from the policy for each row, and how many at random.
        fade_steps: With an environment, both weights are divided by 1 + its steps / this. None keeps them.
            `auto` is 10,000, or None under a base, whose growing room weakens the cloning loss.
        online_rate: Once a model that was trained offline goes online, this multiplies the actor's rates.
    """

    cloning: float | None = None
    adaptive: bool | None = None
    cql: float = 0.0
    cql_actions: int = 4
    fade_steps: int | Literal["auto"] | None = "auto"
    online_rate: float = 0.25

    def __post_init__(self) -> None:
        require((self.cloning or 0) >= 0 and self.cql >= 0, "cloning and cql cannot be negative.")
        require(self.online_rate >= 0, f"online_rate cannot be negative: {self.online_rate}.")
        require(self.cql_actions >= 1, f"cql_actions must be at least 1, not {self.cql_actions}.")
        require(
            self.fade_steps is None or self.fade_steps == "auto" or self.fade_steps > 0,
            "fade_steps must be positive, or null.",
        )


@dataclass(frozen=True)
class BaseSettings:
    """A policy that SAC only corrects: your own, or a model of whoever made the logs.

    Args:
        policy: Your own: a callable from an observation to an action, "module:function", a class, a
            `Policy`, or the path of a saved model.
        kind: The model to fit, if there is no `policy`. With a data set alone, `auto` is `flow` for logs that
            follow a plan, fork or have no rewards, and else `gaussian`. It is `none` if `offline` has a loss,
            or if there are `losses`, a head or an algorithm of your own.
        scale: How far a correction may go with an environment or with `policy`, as a part of half the
            action's range. None is 0.2 for `policy`, 0.04 for a flow, and 1 for a Gaussian.
        ramp_steps: The environment steps in which the room grows to `scale`. None is 100,000 times `scale`,
            and at least 40,000.
        deviations: How far it may go by the logs, in their standard deviations. None is 2, 0.1 for
            forks and for a controller with memory, and 0 without rewards.
        chunk: The steps that a fitted base predicts at once. None is 1, or twice `played`.
        played: How many of them are played before it predicts again. None is half.
        noise: The deviation of the noise that a flow starts from. The states decide that noise, so it needs
            some. None is 1 for a plan without forks and for chunks without rewards, and else 0.
        width: The width of a fitted base's network. None is 128, or 192 for a flow.
        blocks: Its residual blocks. None is 1, or 3 for a flow.
        lr: Its learning rate.
        updates: It stops learning after so many, or never with 0. None is 0 for a flow. For a Gaussian it is
            the number of logged rows, and at least 2,000, since it would else learn their noise by heart.
        batched: Call `policy` once with a whole batch, and not for each observation.
        saved: The description of a saved `policy`. It is filled in, so that loading needs no second file.
    """

    policy: dict[str, Any] | str | Callable[..., Any] | None = None
    kind: Literal["auto", "none", "gaussian", "flow"] = "auto"
    scale: float | None = None
    ramp_steps: int | None = None
    deviations: float | None = None
    chunk: int | None = None
    played: int | None = None
    noise: float | None = None
    width: int | None = None
    blocks: int | None = None
    lr: float = 2e-3
    updates: int | None = None
    batched: bool = False
    saved: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        policy = self.policy
        # As a class_path, a function in a stored file is imported only if the user trusts it.
        if isinstance(policy, Mapping) or (
            isinstance(policy, str) and re.fullmatch(r"[\w.]+:[\w.]+", policy)
        ):
            object.__setattr__(self, "policy", describe_part(policy))
        require(policy is None or not self.is_fitted, "Give a policy or a kind to fit, not both.")
        for name in ("scale", "deviations", "noise", "lr", "updates"):
            require((getattr(self, name) or 0) >= 0, f"{name} cannot be negative: {getattr(self, name)}.")
        for name in ("ramp_steps", "chunk", "played", "width", "blocks"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"{name} must be at least 1, not {value}.")
        require((self.chunk or 1) <= 1000, f"chunk can be at most 1,000, not {self.chunk}.")
        require((self.played or 1) <= (self.chunk or 1000), f"played cannot exceed chunk ({self.chunk}).")

    @property
    def is_fitted(self) -> bool:
        return self.kind in BASE_SIZES

    @property
    def is_used(self) -> bool:
        return self.is_fitted or self.policy is not None

    def resolved(self, spec: DataSpec, wanted: bool) -> "BaseSettings":
        """`wanted` says whether `auto` may fit one."""
        kind, planned = self.kind, spec.smooth and not spec.remembers
        if kind == "auto":
            flows = (
                planned or (spec.forks and not spec.remembers) or not spec.rewarded
            ) and not spec.discrete_actions
            kind = "none" if self.policy or not wanted else "flow" if flows else "gaussian"
        defaults: dict[str, Any] = {"scale": 0.2} if self.policy else {}
        if kind in BASE_SIZES:
            is_flow, (width, blocks) = kind == "flow", BASE_SIZES[kind]
            chunk = self.chunk or (2 * self.played if self.played else 1)
            # A controller's memory adds up every error of a correction, and between two ways lies no third.
            deviations = 0.1 if spec.remembers or spec.forks else 2.0
            defaults = {"chunk": chunk, "played": max(chunk // 2, 1), "width": width, "blocks": blocks}
            defaults |= {
                "scale": 0.04 if is_flow else 1.0,
                "deviations": deviations if spec.rewarded else 0.0,
            }
            defaults["updates"] = 0 if is_flow else max(spec.logged_rows or 20_000, 2000)
            can_sample = is_flow and bool(state_keys(spec.observations))
            require(can_sample or not self.noise, "base.noise needs a flow, and states in the observation.")
            # At a fork, new noise on each step would change sides and go down the middle.
            samples = (planned and not spec.forks) if chunk == 1 else not spec.rewarded
            defaults["noise"] = 1.0 if can_sample and samples else 0.0
        if defaults:
            defaults["ramp_steps"] = max(round(100_000 * (self.scale or defaults["scale"])), 40_000)
        return replace(self, kind=kind, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


@dataclass(frozen=True)
class NormalizationSettings:
    """How observations are scaled before the encoder.

    Args:
        default: For state vectors. `auto` is `mean_std` with a data set alone, and else `running`.
        per_key: A method for single keys. Images are mapped to [-1, 1] unless they are named here.
    """

    default: Normalization = "auto"
    per_key: dict[str, Normalization] = field(default_factory=dict)


@dataclass(frozen=True)
class ScheduleSettings:
    """A decay of all learning rates. It has a horizon of its own, so `max_steps` may grow on resume.

    Args:
        updates: The length of the decay. None keeps the rates constant. With `auto`, the default rates of
            an online run stay for 15,000 updates and then fall as 1 / updates. Any others are constant.
        final_factor: What the rates are multiplied by from then on.
        shape: The curve of a decay that has a length.
    """

    updates: int | Literal["auto"] | None = "auto"
    final_factor: float = 0.1
    shape: Literal["linear", "cosine"] = "linear"

    def __post_init__(self) -> None:
        if self.updates is not None and self.updates != "auto":
            positive = not isinstance(self.updates, str) and self.updates > 0
            require(positive, f"updates must be positive, auto or None, not {self.updates!r}.")
        require(self.final_factor >= 0, f"final_factor cannot be negative: {self.final_factor}.")


@dataclass(frozen=True)
class FederationSettings:
    """Ranks that train alone and average their models now and then.

    Args:
        every: Updates between two averages. None averages the gradients of every update.
        proximal: The weight mu of the penalty mu/2 |weights - last average|^2.
    """

    every: int | None = None
    proximal: float = 0.0

    def __post_init__(self) -> None:
        require(self.every is None or self.every >= 1, f"every must be at least 1, not {self.every}.")
        require(self.proximal >= 0, f"proximal cannot be negative: {self.proximal}.")
        require(self.every or not self.proximal, "proximal needs federated training: set every as well.")


@dataclass(frozen=True)
class Settings:
    """All arguments of `SAC`, which documents them."""

    actor: ActorSettings = field(default_factory=ActorSettings)
    critic: CriticSettings = field(default_factory=CriticSettings)
    temperature: TemperatureSettings = field(default_factory=TemperatureSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)
    normalization: NormalizationSettings = field(default_factory=NormalizationSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    federation: FederationSettings = field(default_factory=FederationSettings)
    discount: float = 0.99
    n_step: int | None = None
    updates_per_step: float | None = None
    camera: CameraSettings = field(default_factory=CameraSettings)
    offline: OfflineSettings = field(default_factory=OfflineSettings)
    losses: list[dict[str, Any]] = field(default_factory=list)
    backend: BackendName = "auto"
    privileged: list[str] = field(default_factory=list)
    base: BaseSettings = field(default_factory=BaseSettings)

    def __post_init__(self) -> None:
        names = isinstance(self.privileged, list) and all(isinstance(key, str) for key in self.privileged)
        require(names, f"privileged must be a list of observation keys, not {self.privileged!r}.")
        require(
            not (self.privileged and self.encoder.shared),
            "A shared encoder would show the privileged keys to the actor. Leave encoder.shared out.",
        )
        require(0 <= self.discount <= 1, f"discount must be in [0, 1], not {self.discount}.")
        require(self.n_step is None or self.n_step >= 1, f"n_step must be at least 1, not {self.n_step}.")
        require(
            self.updates_per_step is None or self.updates_per_step > 0,
            f"updates_per_step must be positive, not {self.updates_per_step}.",
        )

    @property
    def allows_graphs(self) -> bool:
        return self.backend in ("auto", "cuda_graph")

    def resolved(
        self, spec: DataSpec, own_algorithm: bool = False, time_limit: int | None = None
    ) -> "Settings":
        """With the choices made that depend on the data. `own_algorithm` is true for a subclass with one."""
        offline, encoder, actor, critic = self.offline, self.encoder, self.actor, self.critic
        # Under a base, the user's own code would get corrections where it expects actions.
        own_code = own_algorithm or self.losses or actor.head or not actor.squash
        has_loss = offline.cloning is not None or offline.adaptive is not None or offline.cql
        base = self.base.resolved(spec, wanted=spec.mode == "offline" and not (own_code or has_loss))
        if actor.noise_hold is None:  # An object moves only if the arm pushes one way for a while.
            actor = replace(actor, noise_hold=8 if spec.goals else 1)
        if critic.entropy_backup is None:  # The bonus would drown a sparse reward.
            critic = replace(critic, entropy_backup=not spec.goals)
        # A few choices leave little to exploit, and the minimum then makes the policy too timid.
        cautious = spec.continuous_size > 0 or spec.mode != "online"
        if actor.q_reduction == "auto":
            actor = replace(actor, q_reduction="min" if cautious else "mean")
        if critic.target_subset == "auto":
            critic = replace(critic, target_subset=None if cautious else 1)
        if offline.adaptive is None:
            unconstrained = offline.cloning is None and not offline.cql and not base.is_used
            offline = replace(offline, adaptive=spec.mode == "offline" and unconstrained)
        if offline.cloning is None:
            under_base = BASE_CLONING if base.is_used and spec.continuous_size else 0.0
            offline = replace(offline, cloning=ADAPTIVE_CLONING if offline.adaptive else under_base)
        if offline.fade_steps == "auto":
            offline = replace(offline, fade_steps=None if base.is_used else FADE_STEPS)
        if encoder.target is None:
            encoder = replace(encoder, target=not spec.image_keys)
        if encoder.shared is None:
            encoder = replace(encoder, shared=not self.privileged)
        # Later actions of a window are not the policy's. Online they are close; in logs they may not be.
        is_short = time_limit is not None and time_limit <= SHORT_EPISODE and not spec.goals
        online_steps = 8 if base.is_used else 1 if is_short else 3  # A correction keeps them closer still.
        n_step = self.n_step or max(online_steps if spec.mode == "online" else 1, base.played or 1)
        groups: dict[str, Any] = {"offline": offline, "encoder": encoder, "actor": actor, "critic": critic}
        ratio = self.updates_per_step or min(UPDATES_PER_CHUNK / (base.played or 1), 1.0)
        return replace(self, **groups, base=base, n_step=n_step, updates_per_step=ratio)


RESOLVED = {
    **dict.fromkeys(["n_step", "offline.cloning", "offline.adaptive", "encoder.target", "encoder.shared"]),
    **dict.fromkeys(["camera.architecture", "actor.noise_hold", "critic.entropy_backup"]),
    **dict.fromkeys(["base.scale", "base.ramp_steps", "base.deviations", "base.chunk", "base.played"]),
    **dict.fromkeys(["base.noise", "base.width", "base.blocks", "base.updates", "updates_per_step"]),
    **dict.fromkeys(["actor.q_reduction", "critic.target_subset", "base.kind", "offline.fade_steps"], "auto"),
}
"""With this value, a setting is decided as a run starts. On loading, it means the stored one."""


def default_discount(settings: Settings, spec: DataSpec, time_limit: int | None) -> float:
    """A long time limit may raise it, and none lowers it."""
    steps = time_limit or 0
    if settings.base.policy:  # It sees a third of a long episode, and so risks no late fall.
        return round(1 - 3 / min(max(steps, 300), 1000), 6)
    if spec.goals and spec.mode != "offline":  # Sooner is always better, and relabelled goals are near.
        return round(1 - 5 / min(max(steps, 100), 500), 6)
    return Settings.discount


def unused_settings(settings: Settings) -> list[str]:
    """The changed settings that describe a built-in class, where the user has given their own."""
    mlp = "hidden blocks expansion activation final_activation norm dropout unit_norm init output_init"
    heads = {"actor": "squash log_std_bounds soft_bounds std", "critic": "bins"}
    unused = []
    for name, head in heads.items():
        group, default = getattr(settings, name), getattr(Settings(), name)
        keys = [*(mlp.split() if group.class_path else ()), *(head.split() if group.head else ())]
        unused += [
            f"{name}.{k}" for k in keys if to_plain(getattr(group, k)) != to_plain(getattr(default, k))
        ]
    return unused


def idle_settings(settings: Settings, spec: DataSpec, predicts: bool) -> list[str]:
    """The changed settings for kinds of actions or keys that the task does not have."""
    gaussian = "actor.squash actor.log_std_bounds actor.soft_bounds actor.std temperature.entropy_per_dim"
    names = [
        *(() if spec.continuous_size else gaussian.split()),
        *(() if spec.discrete_actions else ["temperature.choice_entropy"]),
        *(() if predicts or not settings.encoder.prediction else ["encoder.prediction"]),
    ]
    return _changed(settings, names)


def idle_base_settings(settings: Settings) -> list[str]:
    """The changed settings for a kind of base that the model does not have."""
    fitted, base = "deviations chunk played noise width blocks lr updates", settings.base
    names = [
        *(() if base.is_fitted else fitted.split()),
        *(() if base.is_used else ["scale", "ramp_steps"]),
        *(() if base.policy and not base.saved else ["batched"]),
    ]
    return _changed(settings, [f"base.{name}" for name in names])


def _changed(settings: Settings, names: list[str]) -> list[str]:
    own, default = dotted(to_plain(settings)), dotted(to_plain(Settings()))
    return [name for name in names if own[name] != default[name]]
