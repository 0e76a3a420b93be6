"""Writes traces that hold nothing but records of training, with any values."""

import struct
from pathlib import Path

from wire import field, frame, varint

PROCESS, PROGRESS, STEP_SUMMARY, PARAMETER_TABLE, PARAMETER_HASHES, SYMPTOM, CHART_STEP = (
    4,
    11,
    16,
    17,
    18,
    19,
    20,
)


def message(number, *values):
    """The values are its fields from 1 on. A list is packed integers, and bytes are whole fields."""
    return field(
        number, *(_field(place, value) for place, value in enumerate(values, 1) if value is not None)
    )


def _field(number, value):
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    if isinstance(value, int):
        return field(number, value % 2**64)
    if isinstance(value, list):
        return field(number, *(varint(item % 2**64) for item in value))
    return field(number, value.encode()) if isinstance(value, str) else value


def write_job(folder, steps, *ranks):
    """Each rank is a list of records."""
    Path(folder).mkdir()
    for rank, records in enumerate(ranks):
        key = f"p{rank + 1}-00000000"
        process = message(PROCESS, rank + 1, rank, 1, 0, len(ranks) if len(ranks) > 1 else 0)
        end = message(PROGRESS, 1, steps, 1, 1)
        block = b"".join([field(1, 1), field(2, key.encode()), process, *records, end])
        Path(folder, f"{key}.journal").write_bytes(frame(block))
    return folder
