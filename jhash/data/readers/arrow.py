"""Arrow IPC files (Feather 2), and the IPC streams that Hugging Face Datasets saves."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from jhash.data.readers import table

_FILE_SIGNATURE = b"ARROW1"


class ArrowReader:
    """A table whose record batches are read, and decompressed, one at a time."""

    suffixes = (".arrow", ".feather", ".ipc", ".arrows")

    def matches_file(self, path: Path, header: bytes) -> bool:
        return header.startswith(_FILE_SIGNATURE + b"\0\0")

    def open_arrays(self, path: Path) -> table.Table:
        with path.open("rb") as file:
            is_stream = file.read(len(_FILE_SIGNATURE)) != _FILE_SIGNATURE

        def open_reader() -> pa.RecordBatchReader:
            source = pa.memory_map(bytes(path))
            return pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)

        def read_group(name: str, group: int) -> Iterator[pa.Array]:
            # A stream has no index of its batches, so all of them are one group.
            for batch in open_reader() if is_stream else [open_reader().get_batch(group)]:
                for chunk in table.flatten_structs(pa.table(batch)).column(name).chunks:
                    chunk.validate(full=True)  # Arrow does not check the offsets in a file.
                    yield chunk

        reader = open_reader()
        if is_stream:
            sizes = [sum(batch.num_rows for batch in reader)]
        else:
            sizes = [reader.get_batch(i).num_rows for i in range(reader.num_record_batches)]
        return table.build_streamed_table(str(path), reader.schema, sizes, read_group)
