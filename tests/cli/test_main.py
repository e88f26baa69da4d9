"""How the command ends when it is stopped, or can't work on this system."""

import signal
import subprocess
import sys

import pytest

import spanloom
from spanloom.cli import app
from spanloom.exporters.formats import Export

AS_ON_WINDOWS = """
import os, signal, sys
del signal.SIGUSR1, os.sysconf, os.pread
sys.modules.update(fcntl=None, resource=None)
from spanloom.cli.app import main
main()
"""


def test_on_windows_the_command_and_the_functions_ask_for_wsl(monkeypatch):
    process = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, "--help"], capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and "needs WSL" in line
    monkeypatch.delattr(signal, "SIGUSR1")
    with pytest.raises(spanloom.SpanloomError, match="needs WSL"):
        spanloom.run("demo", out="never")


@pytest.mark.parametrize("out_exists", [False, True])
def test_a_stopped_export_says_so_and_the_same_command_finishes(tiny_model, tmp_path, monkeypatch, capsys, out_exists):
    write = Export.write

    def write_and_interrupt(*arguments):
        monkeypatch.setattr(Export, "write", write)
        write(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Export, "write", write_and_interrupt)
    # `main` would set these up for the whole process.
    for owner, name in ((app.terminal, "install"), (app.gc, "set_threshold"), (app.signal, "signal")):
        monkeypatch.setattr(owner, name, lambda *_: None)
    out = tmp_path if out_exists else tmp_path / "model"
    monkeypatch.setattr(sys, "argv", ["spanloom", "export", str(tiny_model), "--out", str(out)])
    with pytest.raises(SystemExit, match=r"^75$"):
        app.main()
    assert "Stopped before the end" in capsys.readouterr().err and not (out / "config.json").exists()
    with pytest.raises(SystemExit, match=r"^0$"):
        app.main()
    assert (out / "config.json").exists()
