"""`whynan export --to parquet`: pyarrow writes the batches that the native code builds."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

from whynan import _core

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    print(
        f"whynan: Parquet needs pyarrow, which {sys.executable} cannot import ({error}): "
        "pip install 'whynan[parquet]'",
        file=sys.stderr,
    )
    sys.exit(2)

_Column = tuple[str, str, int, tuple[bytes, ...], list["_Column"]]


def _array(column: _Column) -> Any:
    _, kind, length, buffers, children = column
    arrays = [_array(child) for child in children]
    fields = [pa.field(child[0], array.type) for child, array in zip(children, arrays, strict=True)]
    if kind == "struct":
        arrow_type = pa.struct(fields)
    else:
        arrow_type = pa.list_(fields[0]) if kind == "list" else pa.type_for_alias(kind)
    return pa.Array.from_buffers(
        arrow_type, length, list(map(pa.py_buffer, buffers)), children=arrays or None
    )


class _Files:
    def __init__(self) -> None:
        self._open: dict[Path, tuple[Any, Any]] = {}

    def write(self, path: Path, rows: _Column, is_last: bool) -> None:
        batch = pa.RecordBatch.from_struct_array(_array(rows))
        try:
            if path not in self._open:
                # Given a name, pyarrow would take some for URLs.
                file = pa.OSFile(os.fsencode(path), "wb")
                self._open[path] = pq.ParquetWriter(file, batch.schema, compression="zstd"), file
            self._open[path][0].write_batch(batch)
            if is_last:
                self._close(path)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise OSError(f"{path}: cannot be written: {cause}") from error

    def abandon(self) -> None:
        for path in list(self._open):
            with contextlib.suppress(OSError):
                self._close(path)

    def _close(self, path: Path) -> None:
        writer, file = self._open.pop(path)
        with file:
            writer.close()


def main(out: str, *paths: str) -> int:
    # As Ctrl-C does, this unwinds the export, which removes its files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    files = _Files()
    try:
        status, summary, warnings = _core.export_tables(paths, out, files.write)
    except OSError as error:
        print(f"whynan: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        files.abandon()
    sys.stderr.buffer.write(warnings)
    sys.stderr.flush()
    sys.stdout.buffer.write(summary)
    return status
