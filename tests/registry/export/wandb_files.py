"""A reader for the transaction logs that W&B writes in offline mode."""

import json
import struct
from dataclasses import dataclass, field

_BLOCK_SIZE, _HEADER_SIZE = 32768, 7
_FINAL_CHUNK_KINDS = (1, 4)


@dataclass
class OfflineRunLog:
    run: object = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    axes: dict = field(default_factory=dict)
    kinds: set = field(default_factory=set)


def read_run_log(path):
    from wandb.proto.wandb_internal_pb2 import Record

    run_log = OfflineRunLog()
    for record in map(Record.FromString, _iter_records(path.read_bytes())):
        run_log.kinds.add(kind := record.WhichOneof("record_type"))
        if kind == "run":
            run_log.run = record.run
            run_log.config |= _decode_items(record.run.config.update)
        elif kind == "history":
            run_log.history.append(
                {k: v for k, v in _decode_items(record.history.item).items() if k[0] != "_"}
            )
        elif kind == "summary":
            run_log.summary |= _decode_items(record.summary.update)
        elif kind == "metric":
            run_log.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
    return run_log


def _decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _iter_records(content):
    """Yield each record of a LevelDB log. A chunk has a checksum, length, kind and data, within one block."""
    offset, record = _HEADER_SIZE, b""
    while offset + _HEADER_SIZE <= len(content):
        if (remaining_bytes := _BLOCK_SIZE - offset % _BLOCK_SIZE) < _HEADER_SIZE:
            offset += remaining_bytes
            continue
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        record += content[offset + _HEADER_SIZE : offset + _HEADER_SIZE + length]
        offset += _HEADER_SIZE + length
        if kind in _FINAL_CHUNK_KINDS:
            yield record
            record = b""
