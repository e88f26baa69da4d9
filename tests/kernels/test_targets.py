"""The branches for other processors must compile, or their users would fall back to torch."""

import subprocess

import pytest

from spanloom.kernels import library


@pytest.mark.parametrize("processor", ["skylake-avx512", "cooperlake", "alderlake", "sapphirerapids"])
def test_the_source_is_valid_for_avx512_vnni_bf16_and_amx(processor):
    includes = "".join(f'#include "{path}"\n' for path in sorted(library._SOURCE_FOLDER.glob("*.[ch]")))
    command = ["gcc", "-fopenmp", "-fsyntax-only", "-Werror=implicit", "-DAMX_PERMITTED", f"-march={processor}"]
    result = subprocess.run([*command, "-xc", "-"], input=includes, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
