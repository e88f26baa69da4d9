"""T5's decoder on the C kernels: pre-packed weights, ragged inputs, and a cache whose entries never move."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from spanloom.batching.batch import concatenate
from spanloom.batching.ragged import ragged_layout
from spanloom.kernels.int8 import Int8Matrix
from spanloom.kernels.layer import Matrix
from spanloom.kernels.library import call_kernel, kernels_support
from spanloom.kernels.packed import Fp32Matrix, PackedMatrices
from spanloom.models.layers import Linear
from spanloom.models.model import DecodeState
from spanloom.models.packing import PackedLinear
from spanloom.models.t5.decoder import TorchDecoder
from spanloom.models.t5.model import T5, Block
from spanloom.tasks.examples import TEXT, Ids

_MAX_PARAMETERS = 5e8  # of a decoder whose weights are worth copying
_ENCODER_CHUNK_TOKENS = 2048
_FLOPS_PER_READ = 25  # multiplications that take as long as reading one number from memory


class _PackedBlock:
    """A decoder block's matrices, packed for matmuls with few rows."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.qkv = _pack(block.self_attention.q, block.self_attention.k, block.self_attention.v)
        self.o = _pack(block.self_attention.o)
        self.cross_q = _pack(block.cross_attention.q)
        self.cross_o = _pack(block.cross_attention.o)
        self.wi = _pack(block.feed_forward.wi)
        self.wi_linear = None if block.feed_forward.wi_linear is None else _pack(block.feed_forward.wi_linear)
        self.wo = _pack(block.feed_forward.wo)

    @cached_property
    def absorbed(self) -> tuple[PackedMatrices, PackedMatrices]:
        """Cross-attention's key and value matrices by head, to be applied to the queries and to the result."""
        cross = self.block.cross_attention
        k, v = (linear.merged_weight().unflatten(0, (cross.heads, -1)) for linear in (cross.k, cross.v))
        return PackedMatrices(k), PackedMatrices(v.mT)


class NativeDecoder(TorchDecoder):
    """Packs the decoder's weights once, and uses them for every batch."""

    def __init__(self, model: T5) -> None:
        super().__init__(model)
        self.blocks = [_PackedBlock(block) for block in model.decoder.blocks]
        self.output = _pack_like(model.decoder.blocks[0].feed_forward.wo, model.head(TEXT).output_layer()[0])

    @staticmethod
    def supports(model: T5) -> bool:
        """It copies the decoder's weights, so they must be few, and neither sharded nor gathered a block at a time."""
        is_unsharded = type(model.decoder.get_submodule("blocks")) is nn.ModuleList
        is_unsharded &= not any(hasattr(tensor, "to_local") for tensor in model.decoder.parameters())
        shape = model.config.shape  # Packed matrices are no parameters, so this counts from the shape.
        block_size = shape.width * (8 * shape.attention_width + (2 + shape.gated) * shape.feed_forward)
        packed = [module.matrix for module in model.decoder.modules() if isinstance(module, PackedLinear)]
        is_int8 = any(isinstance(matrix, Int8Matrix) for matrix in packed)  # Its copies are a quarter of the size.
        is_small = shape.decoder_layers * block_size <= _MAX_PARAMETERS * (4 if is_int8 else 1)
        is_aligned = model.config.d_kv % 16 == 0 and model.config.d_model % 16 == 0
        is_fp32 = kernels_support(model.embedding.weight) and not torch.is_autocast_enabled("cpu")
        return is_fp32 and is_unsharded and is_small and is_aligned

    def start(self, inputs: Sequence[Ids], limit: int, beams: int = 1) -> DecodeState:
        return NativeState(self, inputs, limit, beams)

    def caches_cross_attention(self, limit: int, beams: int) -> bool:
        """The alternative attends to the encoder's output itself, and absorbs the projections into the queries.

        That is exact. It costs more arithmetic in each step, but less memory and no projection of the inputs.
        """
        shape = self.model.config.shape
        absorbed_cost = shape.heads * beams * shape.width * limit
        return absorbed_cost > shape.attention_width * (shape.width + _FLOPS_PER_READ * limit)


class NativeState:
    """A beam finds its earlier tokens through a table of cache slots, so reordering beams copies no keys."""

    def __init__(self, decoder: NativeDecoder, inputs: Sequence[Ids], limit: int, beams: int) -> None:
        model = decoder.model
        self.device = torch.device("cpu")
        self._decoder = decoder
        self._is_absorbed = not decoder.caches_cross_attention(limit, beams)
        memory = _encode(model, inputs)
        crosses = [packed.block.cross_attention for packed in decoder.blocks]
        self._memory = [(memory, memory) if self._is_absorbed else (c.k(memory), c.v(memory)) for c in crosses]
        ends = np.cumsum([len(ids) for ids in inputs])
        self._bounds = torch.from_numpy(np.stack([np.r_[0, ends[:-1]], ends], 1))  # [R, 2] of each input's tokens
        # Slots are used in order, so the memory of outputs that end early is never touched.
        slots = len(inputs) * beams * limit
        self._cache = memory.new_empty(len(crosses), slots, 2, model.config.num_heads, model.config.d_kv)
        self._used_slots = 0
        self._history = torch.empty(len(inputs), beams, limit, dtype=torch.int64)  # the slot of each earlier token
        self._biases = torch.stack(model.decoder.block_biases(1 - limit, 0)).contiguous()  # [blocks, H, limit]
        self._length = 0

    def step(self, tokens: Tensor) -> Tensor:
        model = self._decoder.model
        rows, beams, limit = self._history.shape
        self._history[:, :, self._length] = self._used_slots + torch.arange(len(tokens)).view(rows, beams)
        self._used_slots += len(tokens)
        self._length += 1
        _, slots, _, heads, head_width = self._cache.shape
        sizes = len(tokens), heads, head_width, self._length, limit, slots
        x = model.embedding(tokens)
        attended = x.new_empty(len(x), heads * head_width)
        cache_slots = self._history.flatten(0, 1)
        blocks = zip(self._decoder.blocks, self._cache, self._biases, self._memory, strict=True)
        for packed, cache, bias, memory in blocks:
            block = packed.block
            qkv = packed.qkv(block.self_attention.norm(x))
            call_kernel("decode_self_attention", *sizes, cache_slots, qkv, cache, bias, attended)
            packed.o(attended, add_to=x)
            q = packed.cross_q(block.cross_attention.norm(x))
            packed.cross_o(self._cross_attend(q, packed, memory), add_to=x)
            normed = block.feed_forward.norm(x)
            gate = packed.wi_linear(normed) if packed.wi_linear else None
            packed.wo(block.feed_forward.activate(packed.wi(normed), gate, None), add_to=x)
        return self._decoder.output(model.head(TEXT).transform(model.decoder.norm(x), None))

    def keep(self, rows: list[int]) -> None:
        self._bounds = self._bounds[rows]
        self._history = self._history[rows]

    def reorder_beams(self, parents: Tensor) -> None:
        self._history = self._history.take_along_dim(parents[:, :, None], 1).contiguous()

    def _cross_attend(self, q: Tensor, packed: _PackedBlock, memory: tuple[Tensor, Tensor]) -> Tensor:
        """[R * B, H * E] -> [R * B, H * E]"""
        config = self._decoder.model.config
        rows, beams, _ = self._history.shape
        tokens = memory[0].shape[0]
        sizes = beams, tokens, config.num_heads, config.d_kv
        if self._is_absorbed:
            q = packed.absorbed[0](q).view(-1, config.d_model)
            sizes = beams * config.num_heads, tokens, 1, config.d_model
        result = torch.empty_like(q)
        call_kernel("decode_cross_attention", rows, *sizes, self._bounds, q, *memory, result)
        return packed.absorbed[1](result.view(rows * beams, -1)) if self._is_absorbed else result


def _encode(model: T5, inputs: Sequence[Ids]) -> Tensor:
    """Return the encoder's output [I, D], computed a few inputs at a time so that activations stay in CPU cache."""
    lengths = np.array([len(ids) for ids in inputs])
    chunk_of_input = (np.cumsum(lengths) - 1) // _ENCODER_CHUNK_TOKENS
    parts = []
    for chunk in np.unique(chunk_of_input):
        rows = np.flatnonzero(chunk_of_input == chunk)
        embedded = model.embedding(concatenate([inputs[row] for row in rows.tolist()]))
        parts.append(model.encoder(embedded, ragged_layout(lengths[rows], [np.arange(len(rows))])))
    return torch.cat(parts)


def _pack(*linears: Linear) -> Matrix:
    if len(linears) == 1 and isinstance(linears[0], PackedLinear):
        return linears[0].matrix
    return _pack_like(linears[0], torch.cat([linear.merged_weight() for linear in linears]))


def _pack_like(linear: Linear, weight: Tensor) -> Matrix:
    """Pack `weight` [outputs, inputs] in the precision of `linear`."""
    return type(linear.matrix)(weight) if isinstance(linear, PackedLinear) else Fp32Matrix(weight)
