"""Interprets the errors that torch's allocators and communication backends raise."""

import re

import torch

# Only CUDA's caching allocator raises torch.OutOfMemoryError. The others raise a RuntimeError with one of these texts.
_OUT_OF_MEMORY_TEXTS = (
    "out of memory",  # MPS, torch-tpu, and CUDA outside its caching allocator
    "DefaultCPUAllocator: ",
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "Invalid buffer size",  # one tensor is past the limit of MPS
    "RESOURCE_EXHAUSTED",  # XLA, under torch-tpu
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` says that an allocation failed, on any device or in Python."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)


def error_text(error: BaseException) -> str:
    """Return the whole message on one line, without any C++ stack trace. NCCL gives the cause in its last line."""
    message = re.sub(r"^(Exception raised from |frame #\d).*", "", str(error), flags=re.MULTILINE)
    return " ".join(message.split()).rstrip(".")
