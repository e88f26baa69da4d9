import pytest

from spanloom.kernels import library, matmul
from tests.conftest import program


@pytest.fixture(autouse=True, params=["native", "haswell"])
def _each_width(request, monkeypatch):
    """The kernels for this processor, and those for one with AVX2 alone."""
    program("gcc")
    if "avx2" not in library.cpu_info("flags").split():
        pytest.skip("needs an x86 processor")
    monkeypatch.setattr(library, "TARGET", f"-march={request.param}")
    monkeypatch.setattr(matmul, "_is_blas_slow", lambda: True)
    monkeypatch.delenv("SPANLOOM_KERNELS", raising=False)
    assert library.kernels_available()
