"""Reading back what an offline run wrote: a LevelDB-style log of protobuf records."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
FULL, LAST = 1, 4


def run_files(directory):
    """The `.wandb` file of each process that logged under `directory`, oldest first."""
    files = Path(directory).glob("wandb/offline-run-*/run-*.wandb")
    return sorted(files, key=lambda file: records(file, "run")[0].start_time.ToNanoseconds())


def records(file, kind):
    data, found, pieces = file.read_bytes(), [], b""
    position = HEADER
    while position + HEADER <= len(data):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, part = struct.unpack_from("<IHB", data, position)
        start, position = position + HEADER, position + HEADER + length
        if position > len(data):
            break
        pieces += data[start:position]
        if part in (FULL, LAST):
            record, pieces = Record.FromString(pieces), b""
            if record.WhichOneof("record_type") == kind:
                found.append(getattr(record, kind))
    return found


def rows(file):
    """The history, without wandb's own columns. A nested value is under its path: "a.b"."""
    return [
        {
            name: json.loads(item.value_json)
            for item in history.item
            if not (name := item.key or ".".join(item.nested_key)).startswith("_")
        }
        for history in records(file, "history")
    ]
