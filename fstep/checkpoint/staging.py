"""The part of a save that comes before the next step: one copy of the state."""

import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fstep.checkpoint.arrays import Spec, spec_of

_ALIGNMENT = 64
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable
_WORTH_THREADS = 1 << 26
_MADV_WIPEONFORK, _MADV_POPULATE_WRITE = 18, 23
_POPULATED_AT_ONCE = 1 << 21  # The process can map no other memory meanwhile.


class Staging:
    """Host memory for one copy. It is used again, since new pages cost more than the copying."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._specs: dict[str, Spec] = {}
        self._slots: dict[str, Tensor] = {}
        self._arrivals: list[torch.cuda.Event] = []
        self._unpin: weakref.finalize[[], Any] | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def copy(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Contiguous copies on the CPU, which are valid from `wait` until the next call.

        Those from a GPU are queued on its current stream, ahead of any step that overwrites them.
        """
        self._fit(tensors)
        gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        if gpus and self._unpin is None:
            self._pin(next(iter(gpus)))
        try:
            for name, tensor in tensors.items():
                _copy(tensor, self._slots[name])
        finally:
            self._arrivals = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
        return self._slots

    def wait(self) -> None:
        """Return once the copies have arrived. Any thread may call it."""
        for event in self._arrivals:
            event.synchronize()

    @torch.inference_mode(False)
    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        """Get the pages for a large copy in the background, so that the first save need not."""
        if sys.platform == "linux" and sum(t.nbytes for t in tensors.values()) >= _WORTH_THREADS:
            self._fit(tensors)
            memory = next(iter(self._slots.values())).untyped_storage()
            threading.Thread(target=_populate, args=(memory,), daemon=True).start()

    def _fit(self, tensors: Mapping[str, Tensor]) -> None:
        specs = {name: spec_of(tensor) for name, tensor in tensors.items()}
        if specs != self._specs:
            self.release()
            self._slots = _slots_for(tensors)
            self._specs = specs

    def _pin(self, gpu: torch.device) -> None:
        """`pin_memory=True` would round the size up to a power of two, and never free it."""
        memory, runtime = next(iter(self._slots.values())).untyped_storage(), torch.cuda.cudart()
        with torch.cuda.device(gpu):
            if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes(), _FOR_ALL_GPUS)):
                # The copies then block. CUDA reports the refusal once more, at the next launch.
                with suppress(RuntimeError):
                    torch.ones((), device=gpu)
                return

        def unpin() -> None:
            with torch.cuda.device(gpu):
                runtime.cudaHostUnregister(memory.data_ptr())

        self._unpin = weakref.finalize(self, unpin)
        self._unpin.atexit = False

    def release(self) -> None:
        self.wait()
        if self._unpin is not None:
            self._unpin()
        self._specs, self._slots, self._arrivals, self._unpin = {}, {}, [], None


def _copy(tensor: Tensor, slot: Tensor) -> None:
    """`copy_` waits for all of torch's threads, which on busy cores takes longer than the copy."""
    is_its_bytes = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if tensor.is_cpu and is_its_bytes and tensor.data_ptr() and tensor.nbytes < _WORTH_THREADS:
        ctypes.memmove(slot.data_ptr(), tensor.data_ptr(), slot.nbytes)
    else:
        slot.copy_(tensor, non_blocking=tensor.is_cuda)


def _populate(memory: torch.UntypedStorage) -> None:
    """This changes no byte, so a save may run beside it. Before Linux 5.14 it does nothing."""
    advise = ctypes.CDLL(None).madvise  # `mmap.madvise` would hold the GIL.
    for start in range(0, memory.nbytes(), _POPULATED_AT_ONCE):
        size = ctypes.c_size_t(min(_POPULATED_AT_ONCE, memory.nbytes() - start))
        advise(ctypes.c_void_p(memory.data_ptr() + start), size, _MADV_POPULATE_WRITE)


def _slots_for(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values())
    *starts, total = accumulate(sizes, initial=0)
    memory = torch.frombuffer(_allocate(total or 1), dtype=torch.uint8)
    return {
        name: memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (name, tensor), start in zip(tensors.items(), starts, strict=True)
    }


def _allocate(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"A save needs {size:,} bytes for its copy of the state.") from error
    if sys.platform == "linux":
        # Huge pages make the first copy several times faster. And if DataLoader workers shared
        # the pages, every save would leave them holding an old copy.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    return memory
