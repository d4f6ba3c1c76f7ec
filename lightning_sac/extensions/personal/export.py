"""One client's policy from a personal model, with nothing left in it of the other clients.

The first layers take the client as a one-hot vector. They keep only the client's own column of it.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_sac.core.spec import CLIENT_KEY, DataSpec
from lightning_sac.networks.agent import PolicyNetwork
from lightning_sac.networks.encoders.joint import Concatenate


def spec_of_client(spec: DataSpec, client: str) -> DataSpec:
    number = replace(spec.observations[CLIENT_KEY], high=[0.0])
    return replace(
        spec, observations=spec.observations | {CLIENT_KEY: number}, clients=[client], logged_rows=0
    )


@torch.no_grad()
def weights_of_client(network: PolicyNetwork, narrow: PolicyNetwork) -> dict[str, Tensor]:
    """Those of the client that `network` acts for, in the shapes of a `narrow` network for one client."""
    network, features, own = copy.deepcopy(network).cpu(), network.normalizer.features, network.client
    assert own is not None
    keys, count = list(features), features[CLIENT_KEY].size
    offset = sum(features[key].size for key in keys[: keys.index(CLIENT_KEY)])
    if isinstance(network.encoder, Concatenate) and getattr(network.actor.mlp, "input_norm", None):
        _fold_input_norm(network.actor.mlp, slice(offset, offset + count), offset + own)
    weights = network.state_dict()
    for name, wanted in narrow.state_dict().items():
        for axis, size in enumerate(weights[name].shape):
            if size != wanted.shape[axis]:
                start = 0 if size == count else offset  # A wider layer takes all keys side by side.
                kept = [*range(start), start + own, *range(start + count, size)]
                weights[name] = weights[name].index_select(axis, torch.tensor(kept))
    return weights


def _fold_input_norm(mlp: Any, clients: slice, own: int) -> None:
    """Behind a batch norm, the other clients' zeros count too, and its means are their shares of the rows."""
    norm, linear = mlp.input_norm, mlp.layers[0].linear if mlp.settings.hidden else mlp.output
    one_hot = torch.zeros_like(norm.weight)
    one_hot[..., own] = 1
    linear.weight[..., own] = (linear.weight * norm(one_hot))[..., clients].sum(-1)
    for values in norm.state_dict().values():
        values[..., own] = 1  # With a mean, a variance, a weight and a bias of 1, the input 1 stays 1.
