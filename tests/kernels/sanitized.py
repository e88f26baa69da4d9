"""Runs pytest on kernels built with AddressSanitizer and UBSan, and then overruns a tensor on purpose."""

import sys

import pytest
import torch

from spanloom.kernels import library

if __name__ == "__main__":
    library._GCC_OPTIONS += ("-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    if exit_code := pytest.main(sys.argv[2:]):
        sys.exit(exit_code)
    print("All tests passed.", flush=True)
    # Bypass the checks, and go one float past the end in the last, partly filled vector of `out`.
    out = torch.ones(18)
    x = torch.ones(19)
    subtract_scaled = library._load_kernels(sys.argv[1])["subtract_scaled"].function
    subtract_scaled(1, 1, 19, out.data_ptr(), x.data_ptr(), x.data_ptr(), x.data_ptr())
