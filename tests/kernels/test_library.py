"""How the kernels are built, and what happens where they can't be."""

from spanloom.kernels import library


def test_without_a_compiler_the_cost_is_said_once(monkeypatch, tmp_path, log_text):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(library, "TARGET", f"{library.TARGET} ")  # The result for each target is cached.
    assert not library.kernels_available() and not library.kernels_available()
    assert log_text().count("gcc is not installed") == 1 and "times as long" in log_text()


def test_amx_is_permitted_exactly_where_the_processor_has_it():
    assert library._request_amx() == ("amx_tile" in library.cpu_info("flags").split())
