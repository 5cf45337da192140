"""Apache Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from jhash.data.readers import table

_BATCH_ROWS = 4096
_BUFFER_BYTES = 2**20


class ParquetReader:
    """A table whose columns are read separately. List columns are streamed."""

    suffixes = (".parquet", ".pq")

    def matches_file(self, path: Path, header: bytes) -> bool:
        return header.startswith(b"PAR1\x15")

    def open_arrays(self, path: Path) -> table.Table:
        import pyarrow.parquet as pq

        # Through a Python file, because Arrow would parse some local paths as URLs.
        with path.open("rb") as file:
            metadata = pq.read_metadata(file)
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]

        def open_parquet() -> Any:
            source = pa.OSFile(bytes(path))
            return pq.ParquetFile(
                source, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False
            )

        def read_group(name: str, group: int) -> Iterator[pa.Array]:
            for batch in open_parquet().iter_batches(_BATCH_ROWS, [group], [name]):
                yield from table.flatten_structs(pa.table(batch)).column(name).chunks

        schema = metadata.schema.to_arrow_schema()
        return table.build_streamed_table(str(path), schema, sizes, read_group)
