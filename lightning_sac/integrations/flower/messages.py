"""What the server and the sites send each other: plain values as JSON, and at most one checkpoint."""

import io
import json
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from lightning_sac.core.options import to_plain
from lightning_sac.errors import require
from lightning_sac.export.checkpoint import read_checkpoint

VERSION = 2
DESCRIBE, TRAIN = "query", "train"


def pack(values: dict[str, Any], checkpoint: dict[str, Any] | None = None) -> RecordDict:
    content = RecordDict({"values": ConfigRecord({"version": VERSION, "json": json.dumps(to_plain(values))})})
    if checkpoint is not None:
        torch.save(checkpoint, file := io.BytesIO())
        content["checkpoint"] = ArrayRecord({"bytes": Array(np.frombuffer(file.getvalue(), np.uint8))})
    return content


def unpack(message: Message) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint is read as any other is, without running code from it. It is empty if there is none."""
    record, arrays = message.content.config_records["values"], message.content.array_records
    require(record.get("version") == VERSION, "The server and the sites need the same lightning-sac release.")
    stored = io.BytesIO(arrays["checkpoint"]["bytes"].numpy().tobytes()) if arrays else None
    return json.loads(str(record["json"])), {} if stored is None else read_checkpoint(stored)
