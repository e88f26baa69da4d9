"""The structures of layer.c. They hold bare addresses, so whoever fills one keeps its tensors alive."""

import ctypes
from ctypes import c_double, c_int64, c_void_p


class LinearWeights(ctypes.Structure):
    _fields_ = (
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("weights", c_void_p),
        ("group_sums", c_void_p),
        ("scales", c_void_p),
        ("bias", c_void_p),
        ("is_bf16", c_int64),
    )


class NormWeights(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("epsilon", c_double))


class LayerWeights(ctypes.Structure):
    _fields_ = (
        ("heads", c_int64),
        ("activation", c_int64),
        ("is_pre_norm", c_int64),
        ("qkv", LinearWeights),
        ("o", LinearWeights),
        ("wi", LinearWeights),
        ("gate", LinearWeights),
        ("wo", LinearWeights),
        ("attention_norm", NormWeights),
        ("feed_forward_norm", NormWeights),
    )

    def data_ptr(self) -> int:
        """Return its address, as a tensor does."""
        return ctypes.addressof(self)
