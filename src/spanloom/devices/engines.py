"""An engine decides how the training loop's functions run on a device: eagerly, compiled, or as CUDA graphs."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from spanloom.batching.batch import Batch, to_device
from spanloom.devices.hardware import Hardware, return_large_blocks
from spanloom.devices.sharding import is_sharded
from spanloom.models.model import Model

R = TypeVar("R")


class Engine:
    """Runs everything eagerly, on batches of any shape."""

    def __init__(self, hardware: Hardware, activation_checkpointing: bool = False) -> None:
        self.hardware = hardware
        self._activation_checkpointing = activation_checkpointing
        self._ddp: DistributedDataParallel | None = None

    def wrap_model(self, model: Model) -> nn.Module:
        """Apply compilation and activation checkpointing. The returned module averages gradients over the ranks."""
        to_compile = model.compile_regions()
        to_checkpoint = model.sharding_units() if self._activation_checkpointing else []
        for module in dict.fromkeys([*to_compile, *to_checkpoint]):
            forward = type(module).forward.__get__(module)  # This bypasses the wrappers of an earlier phase.
            forward = self.compile(forward) if module in to_compile else forward
            module.forward = partial(_run_checkpointed, forward) if module in to_checkpoint else forward
        if self.hardware.group.size == 1 or any(map(is_sharded, model.parameters())):
            return model
        if self._ddp is None:
            _silence_unused_parameter_warning()
            # Searching for unused heads also stops DDP from rebuilding its buckets, so a resume is exact to the bit.
            self._ddp = DistributedDataParallel(
                model, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
            )
        return self._ddp

    def gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        """Turn DDP's gradient exchange on or off. FSDP2 always exchanges, so that no rank holds full gradients."""
        return nullcontext() if enabled or self._ddp is None else self._ddp.no_sync()

    def compile(self, function: Callable[..., R]) -> Callable[..., R]:
        return function

    def wrap_step(self, function: Callable[..., R]) -> Callable[..., R]:
        """Prepare a function that the loop calls in every step, with positional arguments that are on the host."""
        device = self.hardware.device
        # Only batches move. Dropout keys and scalars stay on the host, where reading them needs no synchronization.
        return lambda *args: function(*(arg.to(device) if isinstance(arg, Batch) else arg for arg in args))

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = None


class CompiledEngine(Engine):
    """Uses torch.compile, for batches that all have the same shape."""

    _is_in_step = False

    def compile(self, function: Callable[..., R]) -> Callable[..., R]:
        backend: dict[str, Any] = {"backend": "tpu"} if self.hardware.device.type == "tpu" else {}
        compiled = torch.compile(function, dynamic=False, fullgraph=True, **backend)
        # Only training steps run compiled. Evaluation uses the same modules, but its shapes never repeat.
        return lambda *args, **kwargs: (compiled if self._is_in_step else function)(*args, **kwargs)

    def wrap_step(self, function: Callable[..., R]) -> Callable[..., R]:
        def call(*args: Any) -> R:
            device_args = to_device(args, self.hardware.device)
            self._is_in_step = True
            try:
                # The optimizer compiles once for each shape of parameter, and a process may train many models.
                with torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096):
                    return function(*device_args)
            finally:
                self._is_in_step = False

        return call


class CudaGraphEngine(CompiledEngine):
    """Also records each function as a CUDA graph, since a small model's step is otherwise mostly kernel launches."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware)
        self._stream = torch.cuda.Stream(hardware.device)

    def wrap_step(self, function: Callable[..., R]) -> Callable[..., R]:
        return _GraphedFunction(super().wrap_step(function), self._stream)

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        # Zero them in place, because the graphs hold their addresses.
        torch._foreach_zero_([parameter.grad for parameter in parameters if parameter.grad is not None])


def engine_for(hardware: Hardware, activation_checkpointing: bool = False) -> Engine:
    if activation_checkpointing and hardware.device.type == "cpu":
        return_large_blocks()
    if not hardware.compile:
        return Engine(hardware, activation_checkpointing)
    # Gradient exchange and activation checkpointing are driven by hooks, which the replay of a graph would skip.
    can_use_graphs = hardware.device.type == "cuda" and hardware.group.size == 1 and not activation_checkpointing
    return CudaGraphEngine(hardware) if can_use_graphs else CompiledEngine(hardware, activation_checkpointing)


def _silence_unused_parameter_warning() -> None:
    """DDP warns once per process, from C++ and past all filters, if no parameter is unused. Trigger that unseen."""
    dummy = DistributedDataParallel(nn.PReLU(), init_sync=False, find_unused_parameters=True)
    with Path(os.devnull).open("w") as devnull, os.fdopen(os.dup(2), "w") as stderr:
        os.dup2(devnull.fileno(), 2)
        try:
            dummy(torch.ones(1))
        finally:
            os.dup2(stderr.fileno(), 2)


def _run_checkpointed(forward: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `forward` with activation checkpointing. No RNG state is saved, since dropout masks follow from keys."""
    from torch.utils.checkpoint import checkpoint

    if not torch.is_grad_enabled():
        return forward(*args)
    return cast(Tensor, checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False))


class _GraphedFunction(Generic[R]):
    """The first call runs and compiles the function, the second records a CUDA graph, and later calls replay it."""

    def __init__(self, function: Callable[..., R], stream: torch.cuda.Stream) -> None:
        self._function = function
        self._stream = stream
        self._static_args: tuple[Any, ...] | None = None  # the buffers that the graph reads
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_result: R

    def __call__(self, *args: Any) -> R:
        if self._static_args is None:
            self._static_args = tree_map_only(Tensor, lambda x: x.to(self._stream.device, copy=True), args)
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*self._static_args)
            torch.cuda.synchronize()
            return result
        for buffer, value in zip(tree_leaves(self._static_args), tree_leaves(args), strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value.pin_memory() if value.is_cpu else value, non_blocking=True)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._static_result = self._function(*self._static_args)
        self._graph.replay()
        return cast(R, tree_map_only(Tensor, Tensor.clone, self._static_result))
