"""A training step as a CUDA graph. Launching its thousands of small kernels takes far longer than running them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Mode = TypeVar("Mode", bound=Hashable)


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor

    def replay(self, tensors: tuple[Tensor, ...]) -> Tensor:
        for recorded, tensor in zip(self.inputs, tensors, strict=True):
            recorded.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return self.result.clone()


class Replayer:
    """Runs one function on `device`. With CUDA, it records the second call of each kind, and replays it from then on.

    So the mode and the tensors' shapes must decide all that the function does, and it may only change tensors in place.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._seen: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}

    def run(self, function: Callable[..., Tensor], mode: Mode, *tensors: Tensor) -> Tensor:
        """`function(mode, *tensors)`, with the tensors moved to the device."""
        if self._stream is None:
            return function(mode, *self._moved(tensors))
        kind = mode, *(tensor.shape for tensor in tensors)
        with torch.cuda.device(self._device):
            if kind not in self._seen:
                self._seen.add(kind)
                return self._warm_up(function, mode, self._moved(tensors))
            if kind not in self._recordings:
                self._recordings[kind] = self._record(function, mode, self._moved(tensors))
            return self._recordings[kind].replay(tensors)

    def forget(self) -> None:
        """For when something else that the function reads has been replaced."""
        self._recordings.clear()

    def _moved(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        return [tensor.to(self._device) for tensor in tensors]

    def _warm_up(self, function: Callable[..., Tensor], mode: Mode, inputs: list[Tensor]) -> Tensor:
        """Optimizers and libraries set themselves up in a first call, on the stream that will be recorded."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = function(mode, *inputs)
        torch.cuda.synchronize()
        return result

    def _record(self, function: Callable[..., Tensor], mode: Mode, inputs: list[Tensor]) -> _Recording:
        # Recordings never run at once and each result is copied out, so they can share their memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = function(mode, *inputs)
        return _Recording(graph, inputs, result)
