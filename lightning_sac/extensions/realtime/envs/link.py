"""The actor's side of the link. A thread sends the spool and fetches weights, so the beat never waits."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import safetensors.torch
from pyarrow import flight
from torch import Tensor

from lightning_sac.errors import UsageError, require
from lightning_sac.export.folder import SavedModel
from lightning_sac.extensions.realtime.envs.messages import (
    LARGEST_MESSAGE,
    Hello,
    Orders,
    Report,
    Scores,
    Setup,
    decode,
    encode,
    run_and_process,
)
from lightning_sac.extensions.realtime.envs.settings import is_loopback, token_for
from lightning_sac.extensions.realtime.envs.spool import Spool
from lightning_sac.networks.agent import PolicyNetwork

log = logging.getLogger(__name__)

POLL, RETRY, TIMEOUT = 0.1, 0.5, 10.0
"""Seconds: between two calls, before a new connection, and for a call without its load."""
USUAL_MESSAGE, SLOWEST = 2**22, 50_000
"""The bytes at which a call takes no further piece, and the bytes a second that it is given time for."""
LARGEST_WEIGHTS = 2**26
LOST_SECONDS = 1.0


class Address(NamedTuple):
    """`authority` holds the certificates that TLS trusts. Empty, it takes any, for a local learner."""

    host: str
    port: int
    token: str | None = None
    authority: bytes | None = None


class Weights(NamedTuple):
    """`tensors` are yet to be copied into `network`. `published` is a time on this machine's clock."""

    network: PolicyNetwork
    tensors: dict[str, Tensor]
    published: float


class Link(threading.Thread):
    """The main thread only reads its attributes, and each is replaced whole.

    Attributes:
        orders: The latest. The weights that they name are there already.
        failure: Why the actor cannot go on.
        heard: When the learner last answered.
        guide: The network of its `Guide`, if the orders have a `share`.
        scores: What to tell the learner of the latest evaluation.
        resting: Whether the actor has stopped stepping, and all of its pieces are in the spool.
    """

    def __init__(
        self,
        find: Callable[[], Address],
        hello: Hello,
        spool: Spool,
        build: Callable[[SavedModel], PolicyNetwork],
    ) -> None:
        super().__init__(daemon=True)
        self._find, self._hello, self._spool, self._build = find, hello, spool, build
        self.orders, self._latest, self.heard, self.resting = Orders(), Orders(), time.monotonic(), True
        self.setup: Setup | None = None
        self.weights: Weights | None = None
        self.guide: PolicyNetwork | None = None
        self.scores: Scores | None = None
        self.failure: Exception | None = None
        self._woken, self._closing = threading.Event(), False
        self._loaded: tuple[str, int] = ("", 0)
        self._complaint, self._guided_session = "", ""

    @property
    def alone(self) -> bool:
        """Whether no learner stands behind the orders just now."""
        silent = time.monotonic() - self.heard > LOST_SECONDS
        return silent or bool(self._complaint) or self._latest.mode == "wait"

    def wake(self) -> None:
        self._woken.set()

    def close(self, seconds: float) -> None:
        """After it has delivered what it can in so many seconds."""
        self._closing = True
        self.wake()
        self.join(seconds)

    def run(self) -> None:
        while self.failure is None:
            try:
                self._talk(self._find())
                return
            except (flight.FlightUnauthenticatedError, flight.FlightServerError) as refusal:
                if self.setup is None:
                    self.failure = UsageError(f"The learner refused this actor. {_cause(refusal)}")
                else:  # It has good weights, and the right learner may yet come.
                    self._complain(f"The learner refused this actor, which goes on. {_cause(refusal)}")
            except (pa.ArrowException, OSError) as error:
                self._complain(
                    f"The learner cannot be reached. Steps are kept until it can. ({_cause(error)})"
                )
            except Exception as error:
                self.failure = error
            if self._closing:
                return
            time.sleep(RETRY)

    def _talk(self, address: Address) -> None:
        options: dict[str, Any] = {"generic_options": [("grpc.enable_http_proxy", 0)]}
        if address.authority is not None:
            options |= {
                "tls_root_certs": address.authority or None,
                "disable_server_verification": not address.authority,
            }
        tls = address.authority is not None
        token = address.token or token_for(address.host, tls)
        require(tls or is_loopback(address.host), f"The token goes to {address.host} only under TLS.")
        self._headers = [(b"authorization", f"Bearer {token}".encode())]
        with flight.connect(
            f"{'grpc+tls' if tls else 'grpc'}://{address.host}:{address.port}", **options
        ) as self._client:
            self._ask("hello", encode(self._hello))
            self._latest = Orders()
            while True:
                self._woken.clear()
                closing, sent = self._closing, self._exchange()
                if self._complaint:
                    log.info("The learner answers.")
                self.heard, self._complaint = time.monotonic(), ""
                if closing and not sent and not self._unsent()[1]:
                    return
                if not self._unsent()[1]:
                    self._woken.wait(POLL)

    def _exchange(self) -> bool:
        """Send a report with the next pieces, and follow the answer. Returns whether there were any."""
        resting = self.resting  # Before the spool is read, or a last piece could slip between the two.
        stream, batches = self._next_batches()
        held, numbers, session = self._spool.streams, list(batches), self._latest.session
        resting = resting and not self._unsent()[1]
        report = Report(
            self._hello.name, session, self._spool.stream, held, stream, numbers, self.scores, resting
        )
        schema = batches[numbers[0]].schema if numbers else pa.schema([])
        options = self._options(sum(batch.nbytes for batch in batches.values()))
        writer, reader = self._client.do_put(
            flight.FlightDescriptor.for_command(encode(report)), schema, options
        )
        with writer:
            for batch in batches.values():
                writer.write_batch(batch)
            writer.done_writing()
            answer = reader.read()
        self._latest = orders = decode(Orders, answer)
        arrived = time.monotonic()
        if orders.mode in ("pause", "stop"):  # These must not wait for the weights.
            self.orders = replace(self.orders, mode=orders.mode)
        if orders.refused is not None:
            self._spool.set_aside(stream, *orders.refused)
        self._spool.release(orders.saved)
        if orders.collecting and orders.run != self._spool.run:
            self._spool.run = orders.run
            if any(run_and_process(own)[0] != orders.run for own in held):
                log.warning(
                    f"{self._spool.folder} has steps of another run. They stay until that is resumed."
                )
        if orders.mode not in ("wait", "stop"):
            if orders.version and (orders.session, orders.version) != self._loaded:
                self._fetch(orders, arrived - orders.age)
            if orders.share is not None and orders.session != self._guided_session:
                self.guide = self._build(SavedModel.of(self._tensors("guide"), {}))
                self._guided_session = orders.session
            self.orders = orders
        return bool(numbers)

    def _unsent(self) -> tuple[str, list[int]]:
        """Only of streams that the learner has answered about, so that none is sent without need."""
        received = self._latest.received
        unknown = dict.fromkeys(self._spool.streams, 2**62)
        return self._spool.unsent(unknown | received) if self._latest.collecting else ("", [])

    def _next_batches(self) -> tuple[str, dict[int, pa.RecordBatch]]:
        (stream, numbers), size = self._unsent(), 0
        batches: dict[int, pa.RecordBatch] = {}
        for number in numbers:
            if (batch := self._spool.read(stream, number)) is None:
                continue
            if batch.nbytes > LARGEST_MESSAGE:
                self._spool.set_aside(stream, number, f"It is larger than {LARGEST_MESSAGE:,} bytes.")
                continue
            size += batch.nbytes
            if batches and (size > USUAL_MESSAGE or batch.schema != next(iter(batches.values())).schema):
                break
            batches[number] = batch
        return stream, batches

    def _fetch(self, orders: Orders, published: float) -> None:
        """A learner that has started anew sends the whole model, and after that only what changes."""
        if orders.session == self._loaded[0] and self.weights is not None:
            self.weights = Weights(self.weights.network, self._tensors("weights"), published)
        else:
            setup = decode(Setup, self._ask("setup"))
            same = self.setup is None or _layout(setup) == _layout(self.setup)
            require(
                same, "The learner now wants other observations, actions or extras. Start the actor again."
            )
            model = SavedModel.of(self._tensors("model"), {})
            self.setup, self.weights = setup, Weights(self._build(model), {}, published)
        self._loaded = orders.session, orders.version

    def _tensors(self, kind: str) -> dict[str, Tensor]:
        tensors = safetensors.torch.load(self._ask(kind))
        sound = not any(tensor.isnan().any() for tensor in tensors.values())
        require(sound, "The learner's weights hold NaN, so the actor stops before it acts with them.")
        return tensors

    def _ask(self, kind: str, body: bytes = b"") -> bytes:
        options = self._options(LARGEST_WEIGHTS if kind == "model" else USUAL_MESSAGE * (kind == "weights"))
        return b"".join(part.body.to_pybytes() for part in self._client.do_action((kind, body), options))

    def _options(self, load: int) -> flight.FlightCallOptions:
        return flight.FlightCallOptions(timeout=TIMEOUT + load / SLOWEST, headers=self._headers)

    def _complain(self, message: str) -> None:
        if message.partition(".")[0] != self._complaint:
            self._complaint = message.partition(".")[0]
            log.warning(message)


def _layout(setup: Setup) -> Any:
    """What an actor cannot change while it runs. Statistics may differ."""
    spec = setup.spec
    shapes = {key: feature["shape"] for key, feature in spec["observations"].items()}
    return shapes, spec["action_low"], spec["action_high"], spec["discrete_actions"], setup.extras


def _cause(error: Exception) -> str:
    text = str(error).partition(". Detail:")[0].partition(". gRPC client debug")[0]
    return text.rpartition("with message: ")[2].strip()
