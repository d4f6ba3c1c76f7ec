"""The metrics of `validate` and `test`. Each episode and row counts once, on any number of ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_sac.core.batch import Episodes

ROW_METRICS = ("td_error", "q", "action_error")


class GroupedMeans(Metric):
    """The means of some quantities within groups."""

    total: Tensor
    count: Tensor
    full_state_update = False

    def __init__(self, groups: int, quantities: int, distributed: bool) -> None:
        super().__init__(sync_on_compute=distributed)
        self.add_state("total", torch.zeros(groups, quantities), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(groups, dtype=torch.int64), dist_reduce_fx="sum")
        self.update(self.total[:0], self.count[:0])  # A rank may get no rows at all.

    def update(self, values: Tensor, group: Tensor) -> None:
        self.total += torch.zeros_like(self.total).index_add_(0, group, values.to(self.total.dtype))
        self.count += torch.bincount(group, minlength=len(self.count))

    def compute(self) -> Tensor:
        """`[groups, quantities + 1]`: the means, then the count."""
        count = self.count[:, None].to(self.total.dtype)
        return torch.cat([self.total / count, count], dim=1)


class Evaluation:
    """Collects the results of one pass over episodes and held-out rows."""

    def __init__(self, clients: Sequence[int | str], device: torch.device, distributed: bool) -> None:
        self.clients = clients
        self.episodes = GroupedMeans(1, 4, distributed).to(device)
        self.rows = GroupedMeans(max(len(clients), 1), len(ROW_METRICS), distributed).to(device)

    def add_episodes(self, episodes: Episodes) -> None:
        reported = ~episodes.success.isnan()
        columns = [episodes.returns, episodes.lengths, episodes.success.nan_to_num(0), reported]
        self.episodes.update(torch.stack(columns, dim=1), torch.zeros_like(reported, dtype=torch.int64))

    def add_rows(self, client: Tensor, td_error: Tensor, q: Tensor, action_error: Tensor) -> None:
        self.rows.update(torch.stack([td_error, q, action_error], dim=1), client)

    def results(self, per_client: bool) -> dict[str, Tensor]:
        results = {}
        *means, count = self.episodes.compute()[0]
        if count:
            results = {"return": means[0], "episode_length": means[1]}
            # Some environments report success only when there is one, so silence counts as failure.
            results |= {"success_rate": means[2]} if means[3] else {}
        table = self.rows.compute()
        present = table[:, -1] > 0
        if present.any():
            overall = (table[present, :-1] * table[present, -1:]).sum(0) / table[:, -1].sum()
            results |= dict(zip(ROW_METRICS, overall, strict=True))
        for place in present.nonzero().flatten().tolist() if per_client else ():
            own = dict(zip((*ROW_METRICS, "rows"), table[place], strict=True))
            results |= {f"client_{self.clients[place]}/{name}": value for name, value in own.items()}
        return results
