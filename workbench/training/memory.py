"""Counts the memory that comes and goes within a step."""

import ctypes

import paddle


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _allocated_bytes(device: str) -> int:
    """By the allocator's own books. On a CPU that takes glibc 2.33; with any other it is 0."""
    if device == "gpu":
        return int(paddle.device.cuda.memory_allocated())
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo.restype = _Mallinfo
    books = mallinfo()
    return int(books.uordblks + books.hblkhd)


class Buffers:
    """The bytes of gathered weights, and of whole gradients that are yet to be scattered."""

    def __init__(self) -> None:
        self.now = 0
        self.peak = 0

    def take(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def give_back(self, size: int) -> None:
        self.now -= size


class Activations:
    """The most that has been allocated since this was made, apart from `buffers`, whenever it was asked to `look`."""

    def __init__(self, device: str, buffers: Buffers) -> None:
        self._device = device
        self._buffers = buffers
        self._at_start = self._in_use()
        self.peak = 0

    def _in_use(self) -> int:
        return _allocated_bytes(self._device) - self._buffers.now

    def look(self) -> None:
        self.peak = max(self.peak, self._in_use() - self._at_start)
