"""How the loop's functions are run on a device: as written, or compiled and replayed as CUDA graphs."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from spanloom.batching.batch import Batch, to_device
from spanloom.devices.hardware import Hardware
from spanloom.devices.sharding import is_sharded
from spanloom.models.model import Model

P = ParamSpec("P")
R = TypeVar("R")


class Engine:
    """Runs everything as written, on batches of any shape."""

    def __init__(self, hardware: Hardware, recompute: bool = False) -> None:
        self.hardware, self._recompute = hardware, recompute
        self._replicated: nn.Module | None = None

    def autocast(self) -> AbstractContextManager[Any]:
        return self.hardware.autocast()

    def wrap_model(self, model: Model) -> nn.Module:
        """What the loop calls in place of the model. Across ranks it averages the gradients."""
        regions, blocks = model.compile_regions(), model.sharding_units() if self._recompute else []
        for module in dict.fromkeys([*regions, *blocks]):
            forward = type(module).forward.__get__(module)  # not an earlier phase's
            forward = self.compile(forward) if module in regions else forward
            module.forward = _recomputed(forward) if module in blocks else forward
        if self.hardware.group.size == 1 or any(map(is_sharded, model.parameters())):
            return model
        # Looking for unused heads also keeps the buckets as they are, and with them the last bit after a resume.
        if self._replicated is None:
            _use_up_warning()
            self._replicated = nn.parallel.DistributedDataParallel(
                model, init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True
            )
        return self._replicated

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """FSDP2 exchanges gradients after every micro-batch, so that no rank ever holds them whole."""
        replicated = self._replicated
        return (
            replicated.no_sync()
            if isinstance(replicated, nn.parallel.DistributedDataParallel) and not is_last
            else nullcontext()
        )

    def compile(self, function: Callable[P, R]) -> Callable[P, R]:
        return function

    def wrap_step(self, function: Callable[P, R]) -> Callable[P, R]:
        """`function` made ready to be called on every step, with arguments that are on the host."""

        def call(*arguments: Any) -> R:
            # Keys and scalars stay on the host, where reading them costs no wait.
            placed = [x.to(self.hardware.device) if isinstance(x, Batch) else x for x in arguments]
            return cast(Callable[..., R], function)(*placed)

        return cast(Callable[P, R], call)

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = None


class CompiledEngine(Engine):
    """Compiles for batches of one shape."""

    _in_step = False

    def compile(self, function: Callable[P, R]) -> Callable[P, R]:
        backend: dict[str, Any] = {"backend": "tpu"} if self.hardware.device.type == "tpu" else {}
        compiled = torch.compile(function, dynamic=False, fullgraph=True, **backend)

        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            # Only the loop's functions run compiled. Evaluation shares the modules, but its shapes never repeat.
            return (compiled if self._in_step else function)(*arguments, **keywords)

        return call

    def wrap_step(self, function: Callable[P, R]) -> Callable[P, R]:
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            self._in_step, placed = True, to_device(arguments, self.hardware.device)
            try:
                # The optimizer compiles once for each shape of parameter, and a process may train many models.
                with torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096):
                    return function(*placed, **keywords)
            finally:
                self._in_step = False

        return call


class GraphEngine(CompiledEngine):
    """Also records each function as a CUDA graph, since a small model's step is otherwise mostly kernel launches."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware)
        self._stream = torch.cuda.Stream(hardware.device)

    def wrap_step(self, function: Callable[P, R]) -> Callable[P, R]:
        return cast(Callable[P, R], _Replayed(super().wrap_step(function), self._stream))

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        # The graphs hold the gradients' addresses.
        torch._foreach_zero_([parameter.grad for parameter in parameters if parameter.grad is not None])


def engine_for(hardware: Hardware, recompute: bool = False) -> Engine:
    if not hardware.compile:
        return Engine(hardware, recompute)
    # Exchanges between ranks and recomputation are driven by hooks, which a replay would skip.
    is_plain = hardware.device.type == "cuda" and hardware.group.size == 1 and not recompute
    return GraphEngine(hardware) if is_plain else CompiledEngine(hardware, recompute)


def _use_up_warning() -> None:
    """Once in a process, torch's C++ advises against a search that finds no unused parameter. No filter reaches it."""
    small = nn.parallel.DistributedDataParallel(nn.PReLU(), init_sync=False, find_unused_parameters=True)
    with Path(os.devnull).open("w") as nowhere, os.fdopen(os.dup(2), "w") as kept:
        os.dup2(nowhere.fileno(), 2)
        try:
            small(torch.ones(1))
        finally:
            os.dup2(kept.fileno(), 2)


def _recomputed(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """No random state is kept, since a dropout mask follows from its key."""
    from torch.utils.checkpoint import checkpoint

    def call(*arguments: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(*arguments)
        return cast(Tensor, checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False))

    return call


class _Replayed(Generic[R]):
    """The first call runs and compiles, the second is recorded, and from then on the record is replayed."""

    def __init__(self, function: Callable[..., R], stream: torch.cuda.Stream) -> None:
        self._function, self._stream = function, stream
        self._arguments: tuple[Any, ...] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: R

    def __call__(self, *arguments: Any) -> R:
        if self._arguments is None:
            self._arguments = tree_map_only(Tensor, lambda x: x.to(self._stream.device, copy=True), arguments)
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*self._arguments)
            torch.cuda.synchronize()
            return result
        for place, value in zip(tree_leaves(self._arguments), tree_leaves(arguments), strict=True):
            if isinstance(value, Tensor):
                place.copy_(value.pin_memory() if value.is_cpu else value, non_blocking=True)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._function(*self._arguments)
        self._graph.replay()
        return cast(R, tree_map_only(Tensor, Tensor.clone, self._result))
