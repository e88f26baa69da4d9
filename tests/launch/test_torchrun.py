import signal

import pytest
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from spanloom.launch import torchrun
from tests.services import free_port


@pytest.fixture
def launch(monkeypatch):
    """Return a function that runs a shell script as two ranks. torchrun's signal handlers are removed afterwards."""

    def run(script):
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
        monkeypatch.setattr("sys.argv", ["torchrun", *options, "sh", "-c", script])
        torchrun.main()

    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    }
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("script", "exit_code"),
    [
        ("exit 75", 75),
        ("exit 2", 2),
        ("[ $RANK = 1 ] && exit 75; exec sleep 60", 75),
        ("[ $RANK = 1 ] && kill -TERM $PPID; exec sleep 60", 75),
    ],
)
def test_a_stop_or_a_wrong_recipe_keeps_its_exit_code(launch, script, exit_code):
    with pytest.raises(SystemExit, match=f"^{exit_code}$"):
        launch(script)


def test_success_and_crashes_end_as_under_torchrun(launch):
    launch("exit 0")
    for script in ("exit 1", "kill -KILL $$$$"):
        with pytest.raises(ChildFailedError):
            launch(script)
