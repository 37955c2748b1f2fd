"""Arrays that would fill the memory, such as the logits of a long run, kept in files that vanish with them."""

import math
import mmap
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from context_bins.system.cache import cache_root
from context_bins.system.limits import check_space, memory_budget

_NEVER_SPILLED, _ALWAYS_SPILLED = 1 << 26, 1 << 29  # bytes
_SHARE = 16  # one of so many arrays that a check holds at once
_TICK = 0.05  # seconds


def is_too_large(size: int) -> bool:
    return size > _NEVER_SPILLED and size > min(memory_budget() // _SHARE, _ALWAYS_SPILLED)


def large_zeros(*shape: int) -> NDArray[np.float32]:
    """An array like any other. If it is too large, only what has just been used of it is in this process's memory."""
    size = 4 * math.prod(shape)
    if not is_too_large(size):
        return np.zeros(shape, np.float32)
    with _scratch(size) as file:
        file.truncate(size)
        mapped = mmap.mmap(file.fileno(), size)
    if hasattr(mmap, "MADV_DONTNEED"):
        threading.Thread(target=_keep_letting_go, args=[weakref.ref(mapped)], daemon=True).start()
    return np.frombuffer(mapped, np.float32).reshape(shape)


def _keep_letting_go(reference: "weakref.ref[mmap.mmap]") -> None:
    """The values stay in the file, and come back when they are read."""
    while (mapped := reference()) is not None:
        mapped.madvise(mmap.MADV_DONTNEED)
        del mapped
        time.sleep(_TICK)


def _scratch(size: int) -> IO[bytes]:
    """In the cache's folder, since the system's own for such files may lie in memory."""
    cache_root().mkdir(parents=True, exist_ok=True)
    check_space(cache_root(), size, "Use fewer tokens, or set QNN_RUNNER_CACHE to a larger disk.")
    return tempfile.TemporaryFile(dir=cache_root())


class Shelf:
    """Keeps arrays, and once they are too many, all further ones in a file."""

    def __init__(self) -> None:
        self._size, self._file = 0, list[IO[bytes]]()

    def keep(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """What gives a copy of it."""
        self._size += array.nbytes
        if not self._file and is_too_large(self._size):
            self._file.append(file := _scratch(self._size))
            weakref.finalize(self, file.close)
        if not self._file:
            return array.copy
        start = self._file[0].seek(0, 2)
        self._file[0].write(np.ascontiguousarray(array).data)
        return partial(self._read, start, array.dtype, array.shape)

    def _read(self, start: int, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        self._file[0].seek(start)
        return np.fromfile(self._file[0], dtype, math.prod(shape)).reshape(shape)
