import os
import subprocess
import sys
from pathlib import Path

import pytest

from spanloom.kernels import library


@pytest.mark.long
def test_the_kernel_tests_pass_under_sanitizers_which_catch_an_overrun(tmp_path):
    width = library.TARGET.removeprefix("-march=")
    if width == "haswell" and "avx512f" not in library.cpu_info("flags").split():
        pytest.skip("the native build has the same vector width")
    # The C++ library must be there from the start, or the sanitizer can't pass on torch's exceptions.
    names = "libasan.so", "libstdc++.so.6"
    runtimes = [subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip() for name in names]
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    folder = Path(__file__).parent
    options = ["-q", "-x", "--capture=sys", "-m", "not long", "-k", width, f"--basetemp={tmp_path}/tests"]
    command = [sys.executable, "-m", "tests.kernels.sanitized", library.TARGET, *options, folder]
    process = subprocess.run(
        command, cwd=folder.parents[1], env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert "All tests passed." in process.stdout, process.stdout + process.stderr
    assert process.returncode and "heap-buffer-overflow" in process.stderr and "subtract_scaled" in process.stderr
