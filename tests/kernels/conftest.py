import pytest

from spanloom.kernels import library, matmul
from tests.conftest import require_program


@pytest.fixture(autouse=True, params=["native", "haswell"])
def _each_vector_width(request, monkeypatch):
    """Run each test on kernels built for this processor, and on kernels built for AVX2 only."""
    require_program("gcc")
    if "avx2" not in library.cpu_info("flags").split():
        pytest.skip("needs an x86 processor")
    monkeypatch.setattr(library, "TARGET", f"-march={request.param}")
    monkeypatch.setattr(matmul, "_is_blas_slow", lambda: True)
    monkeypatch.delenv("SPANLOOM_KERNELS", raising=False)
    assert library.kernels_available()
