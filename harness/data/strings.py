"""A sequence of millions of strings in two arrays, which can be memory-mapped."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

_BLOCK_SIZE = 1 << 14
_ERROR_HANDLER = "surrogatepass"  # JSON and file names can hold lone surrogates


class StringArray(Sequence[str]):
    """Strings as UTF-8 in one `buffer`, with their start and end offsets in `spans` [N, 2].

    Indexing with a slice or an index array returns a view that shares the buffer.
    """

    def __init__(self, buffer: np.ndarray, spans: np.ndarray) -> None:
        self._buffer = np.asarray(buffer)
        self._view = self._buffer.data
        self._spans = np.asarray(spans)

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> StringArray:
        builder = StringArrayBuilder()
        for string in strings:
            builder.append(string)
        return builder.build()

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> StringArray: ...
    def __getitem__(self, index: Any) -> str | StringArray:
        spans = self._spans[index]
        if spans.ndim == 2:
            return StringArray(self._buffer, spans)
        start, end = spans.tolist()
        return str(self._view[start:end], "utf-8", _ERROR_HANDLER)

    def __iter__(self) -> Iterator[str]:
        view = self._view
        for offset in range(0, len(self), _BLOCK_SIZE):
            for start, end in self._spans[offset : offset + _BLOCK_SIZE].tolist():
                yield str(view[start:end], "utf-8", _ERROR_HANDLER)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StringArray | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"StringArray({len(self):,} strings, starting with {list(self[:3])})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the strings of this view, and not the whole buffer."""
        return StringArray.from_strings, (list(self),)

    def tolist(self) -> list[str]:
        return list(self)

    def save(self, prefix: Path) -> None:
        """Write two files whose paths start with `prefix`."""
        is_sparse_view = 2 * int(np.diff(self._spans).sum()) < len(self._buffer)
        strings = StringArray.from_strings(self) if is_sparse_view else self
        np.save(f"{prefix}.buffer.npy", strings._buffer)
        np.save(f"{prefix}.spans.npy", strings._spans)

    @classmethod
    def load(cls, prefix: Path) -> StringArray:
        return cls(*(np.load(f"{prefix}.{name}.npy", "r") for name in ("buffer", "spans")))


class StringArrayBuilder:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, string: str) -> None:
        self._buffer += string.encode("utf-8", _ERROR_HANDLER)
        self._offsets.append(len(self._buffer))

    def build(self) -> StringArray:
        offsets = np.asarray(self._offsets)
        spans = np.stack([offsets[:-1], offsets[1:]], axis=1)
        return StringArray(np.frombuffer(self._buffer, np.uint8), spans)
