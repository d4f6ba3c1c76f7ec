"""The server's side: agree on the statistics, then average the sites' checkpoints round by round."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from logging import INFO, WARNING
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
from flwr.app import Message
from flwr.common import log
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from lightning_sac.core.batch import RewardSummary
from lightning_sac.core.options import validated
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.clients.joining import require_same_order
from lightning_sac.data.clients.pooling import pool_specs
from lightning_sac.data.formats.parsing import numeric_order
from lightning_sac.data.statistics import combine
from lightning_sac.errors import TrainingError, UsageError, require
from lightning_sac.export.checkpoint import HEADER_KEY, Header, read_checkpoint
from lightning_sac.extensions.personal.data import with_clients
from lightning_sac.integrations.flower import messages
from lightning_sac.integrations.flower.averaging import average, check_update
from lightning_sac.integrations.flower.settings import CHECKPOINT, FINISHED, HISTORY, RunSettings
from lightning_sac.module import SAC
from lightning_sac.training.stored_data import DATA_KEY
from lightning_sac.utils.files import atomic_write

KEY, VERSION = "flower", 1
"""The entry that the server adds to its checkpoint, and the version of that."""
POLL_SECONDS = 0.5
NO_BOUNDS = (
    "The action bounds are the range of these sites' logs, so a site with larger actions cannot join later. "
    "To allow that, start anew with action_low and action_high."
)


class Reply(NamedTuple):
    values: dict[str, Any]
    checkpoint: dict[str, Any]


@dataclass
class Server:
    grid: Grid
    settings: RunSettings
    model: Callable[..., SAC]

    def __post_init__(self) -> None:
        self.folder = Path(self.settings.output).expanduser()
        self._unanswered: dict[str, int] = {}

    def run(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / FINISHED).unlink(missing_ok=True)
        shared = self._resume() if (self.folder / CHECKPOINT).exists() else self._agree()
        while shared[KEY]["round"] < self.settings.rounds:
            shared = self._round(shared)
        log(INFO, f"The shared model is {self.folder / CHECKPOINT}.")
        (self.folder / FINISHED).touch()

    def _agree(self) -> dict[str, Any]:
        """The first model, whose normalisers have the statistics of all sites' rows."""
        replies: dict[str, Reply] = {}
        while len(replies) < self.settings.sites:
            self._wait_for(self.settings.sites)
            replies = self._ask(messages.DESCRIBE, {}, strict=True)
        spec = pool_specs(
            {name: DataSpec.from_plain(reply.values["spec"]) for name, reply in replies.items()}
        )
        columns = {
            name: validated(dict[str, list[str]], r.values["columns"], "columns")
            for name, r in replies.items()
        }
        require_same_order(columns)
        if spec.bounds_from == "data":
            log(WARNING, NO_BOUNDS)
        if self.settings.personal:
            spec = with_clients(spec, sorted(replies, key=numeric_order))
        summaries = (validated(list[float], reply.values["rewards"], "rewards") for reply in replies.values())
        rewards = reduce(combine, (RewardSummary(*own) for own in summaries))
        lightning.seed_everything(self.settings.seed, verbose=False)
        model = self.model(spec=spec)
        require(
            (model.settings.federation.every or self.settings.updates) == self.settings.updates,
            f"A round has {self.settings.updates} updates, so federation.every must be that, or be left out.",
        )
        log(INFO, f"{', '.join(replies)} have agreed on the statistics of {spec.logged_rows:,} transitions.")
        state = {
            "version": VERSION,
            "round": 0,
            "rewards": list(rewards),
            "columns": reduce(or_, columns.values()),
        }
        return {"state_dict": model.state_dict(), KEY: state}

    def _resume(self) -> dict[str, Any]:
        shared = read_checkpoint(path := self.folder / CHECKPOINT)
        require(
            isinstance(shared.get(KEY), dict) and shared[KEY].get("version") == VERSION,
            f"{path} is not from a federated run of this release. Choose another output folder.",
        )
        self.model().load_state_dict(shared["state_dict"])  # It raises if the networks differ.
        personal = bool(Header.of(shared["state_dict"]).spec.clients)
        require(personal == self.settings.personal, f"{path} has personal set to {personal}. Keep that.")
        if (done := shared[KEY]["round"]) >= self.settings.rounds:
            log(WARNING, f"{path} has had {done} rounds, so nothing is trained. Change rounds or output.")
            return shared
        log(INFO, f"Resuming after round {done}.")
        self._wait_for(self.settings.sites, self.settings.patience)
        return shared

    def _round(self, shared: dict[str, Any]) -> dict[str, Any]:
        state, start = shared[KEY], time.monotonic()
        steps = shared.get("global_step", 0) + self.settings.updates
        clients = Header.of(shared["state_dict"]).spec.clients
        sent = {name: value for name, value in shared.items() if name != KEY}
        sent = _renamed(sent, [messages.alias_of(name) for name in clients])
        order = {"steps": steps, "seed": self.settings.seed, "rewards": state["rewards"]}
        order["columns"] = state["columns"]
        replies = self._ask(messages.TRAIN, order, sent)
        rows = {name: reply.values["rows"] for name, reply in replies.items()}
        mean = average([reply.checkpoint for reply in replies.values()], list(rows.values()))
        mean = _renamed(mean, clients) | {KEY: state | {"round": state["round"] + 1}}
        with atomic_write(self.folder / CHECKPOINT, overwrite=True) as partial:
            torch.save(mean, partial)
        record = {
            "round": mean[KEY]["round"],
            "updates": steps,
            "seconds": round(time.monotonic() - start, 1),
        }
        record["sites"] = {
            name: {"rows": rows[name]} | reply.values["losses"] for name, reply in replies.items()
        }
        with (self.folder / HISTORY).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        log(INFO, f"Round {record['round']} of {self.settings.rounds}: averaged {', '.join(replies)}.")
        return mean

    def _ask(
        self, kind: str, order: dict[str, Any], checkpoint: dict[str, Any] | None = None, strict: bool = False
    ) -> dict[str, Reply]:
        """The sound replies of all free nodes by name, and at least one. If `strict`, no site may fail."""
        replies: dict[str, Reply] = {}
        while not replies:
            nodes, failures = self._wait_for(1), []
            sent = [Message(messages.pack(order, checkpoint), node, kind) for node in nodes]
            for message in self._answers(dict(zip(self.grid.push_messages(sent), nodes, strict=True))):
                try:
                    name, reply = _checked(message, checkpoint)
                    require(name not in replies, f"Two sites are called {name}. Give each its own name.")
                    replies[name] = reply
                except UsageError as error:
                    log(WARNING, str(error))
                    failures += [] if message.has_error() and _was_lost(message) else [str(error)]
            if failures and (strict or not replies):
                raise TrainingError(" ".join(failures))
        return dict(sorted(replies.items()))

    def _answers(self, waiting: dict[str, int]) -> list[Message]:
        """Those that come within `patience` of the first sound one."""
        answers: list[Message] = []
        deadline = float("inf")
        while waiting and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for message in self.grid.pull_messages(list(waiting)):
                del waiting[message.metadata.reply_to_message_id]
                answers.append(message)
                if not message.has_error():
                    deadline = min(deadline, time.monotonic() + self.settings.patience)
        if waiting:
            log(WARNING, f"{len(waiting)} of the nodes did not answer in time. The run goes on without them.")
        self._unanswered |= waiting
        return answers

    def _wait_for(self, count: int, seconds: float = float("inf")) -> list[int]:
        """The nodes that are online and not still busy with an earlier message."""
        deadline, told = time.monotonic() + seconds, False
        while True:
            for late in self.grid.pull_messages(list(self._unanswered)) if self._unanswered else ():
                del self._unanswered[late.metadata.reply_to_message_id]
            nodes = [node for node in self.grid.get_node_ids() if node not in self._unanswered.values()]
            if len(nodes) >= count or time.monotonic() > deadline:
                return nodes
            if not told:
                log(INFO, f"Waiting for sites: {len(nodes)} of {count} are here.")
            told = True
            time.sleep(POLL_SECONDS)


def _renamed(checkpoint: dict[str, Any], clients: list[str]) -> dict[str, Any]:
    """With these names for the clients of a personal model."""
    header = Header.of(checkpoint["state_dict"])
    header = replace(header, spec=replace(header.spec, clients=clients))
    renamed = checkpoint | {"state_dict": checkpoint["state_dict"] | {HEADER_KEY: header.encode()}}
    if clients and DATA_KEY in checkpoint:
        renamed[DATA_KEY] = checkpoint[DATA_KEY] | {"personal": clients}
    return renamed


def _was_lost(message: Message) -> bool:
    return message.error.code not in (
        ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
        ErrorCode.LOAD_CLIENT_APP_EXCEPTION,
    )


def _checked(message: Message, sent: dict[str, Any] | None) -> tuple[str, Reply]:
    name = f"node {message.metadata.src_node_id}"
    if message.has_error():
        raise UsageError(f"The {name} failed: {message.error.reason}")
    try:
        reply = Reply(*messages.unpack(message))
        name = validated(str, reply.values["name"], "name")
        if sent is not None:
            require(validated(int, reply.values["rows"], "rows") > 0, "It has no rows.")
            validated(dict[str, float], reply.values["losses"], "losses")
            check_update(reply.checkpoint, sent)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"The reply of {name} is left out. {error}") from None
    return name, reply
