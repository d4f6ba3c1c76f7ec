"""The only file that touches private names of Lightning and torch. Check it first after an upgrade."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, Timer
from lightning.pytorch.trainer import call
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


# The Trainer


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return cast(Any, trainer).callbacks


def take_over_global_step(trainer: Trainer) -> Callable[[], None]:
    """Stop Lightning from counting every optimizer's steps. Returns what adds one to `global_step`."""
    loop: Any = trainer.fit_loop.epoch_loop.manual_optimization
    loop._on_before_step = loop._on_after_step = do_nothing

    def count() -> None:
        loop.optim_step_progress.increment_ready()
        loop.optim_step_progress.increment_completed()

    return count


def mend_epoch_count(trainer: Trainer) -> None:
    """A finished run counts its last epoch and keeps its place in it, so a resume would count it twice."""
    epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop.batch_progress
    if not (trainer.ckpt_path and batches.current.completed and epochs.total.completed == epochs.total.ready):
        return
    if batches.current.completed >= trainer.num_training_batches:
        batches.reset_on_run()
    else:
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started = counts.processed = counts.completed = counts.completed - 1


def keep_ddp_idle(trainer: Trainer) -> None:
    """DDP would expect each backward pass to reach every weight, and give all ranks the first's buffers."""
    strategy: Any = trainer.strategy
    if strategy.model is not trainer.lightning_module:
        strategy.pre_backward = do_nothing
        strategy.model.require_forward_param_sync = False


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """Before every batch, Lightning asks rank 0 whether its own handler saw SIGTERM."""
    cast(Any, trainer.fit_loop.epoch_loop)._broadcast_sigterm_tensor = do_nothing


def syncs_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def train_loader_of(trainer: Trainer) -> Any:
    """What `fit` was given, which the Trainer shows only once training has begun."""
    return trainer.fit_loop._data_source.instance


def call_hooks(trainer: Trainer, name: str, *arguments: Any) -> None:
    call._call_callback_hooks(trainer, name, *arguments)
    call._call_lightning_module_hook(trainer, name, *arguments)


def do_nothing(*_: Any) -> None:
    pass


# Callbacks, loggers and the command


def time_limit(timer: Timer) -> float | None:
    return timer._duration


def is_default_checkpoint(callback: Callback) -> bool:
    names = ["filename", "monitor", "save_last", "save_top_k", "save_weights_only", "dirpath"]
    names += ["_every_n_epochs", "_every_n_train_steps", "_train_time_interval"]
    default = ModelCheckpoint()
    return type(callback) is ModelCheckpoint and all(
        getattr(callback, n) == getattr(default, n) for n in names
    )


def set_refresh_rate(bar: RichProgressBar, rate: int) -> None:
    bar._refresh_rate = rate


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Write a raw summary through TensorBoard's `SummaryWriter`."""
    writer._get_file_writer().add_summary(summary, step)


def ignore_checkpoint_hparams(cli: Any) -> None:
    """LightningCLI would let a checkpoint's settings override the command line, and build what they name."""
    cli._parse_ckpt_path = do_nothing


def subcommand_parser(cli: Any, name: str) -> Any:
    return cli._parser(name)


# torch


def has_hooks(module: nn.Module) -> bool:
    """Whether anything runs beside the `forward` of its class, or beside the gradient of its own weights."""
    hooks = [getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]
    hooks += [w._backward_hooks or w._post_accumulate_grad_hooks for w in module.parameters(recurse=False)]
    return "forward" in vars(module) or any(hooks)


def is_compiled(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl or getattr(module, "_compiler_ctx", None))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A scheduler also wraps `step`, only to note that it ran."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return replaced or any([*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks])


def mark_stepped(optimizer: Optimizer) -> None:
    """Or a scheduler would warn that it ran before its optimizer."""
    cast(Any, optimizer)._opt_called = True


def skip_step_if(optimizer: Optimizer, flag: Tensor | None) -> None:
    """A fused optimizer reads this flag on the device, as it does for a gradient scaler."""
    cast(Any, optimizer).found_inf = None if flag is None else flag.float()


def hooks_registered() -> int:
    """A count that grows whenever a hook is added to any module, tensor or optimizer."""
    return torch.utils.hooks.RemovableHandle.next_id


def registries_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The live dicts that hold these modules' children, parameters and buffers."""
    return [held for m in modules for held in (m._modules, m._parameters, m._buffers) if held]


def inductor() -> Callable[..., Any]:
    return torch._dynamo.lookup_backend("inductor")
