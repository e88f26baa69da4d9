"""Runs torchrun, but exits with the code of its ranks. torchrun itself exits 1 after a clean stop, as after a crash."""

import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from spanloom.errors import InputError, Stopped


def main() -> None:
    try:
        run.main()
    except SignalException:  # torchrun has passed the signal on, and waited for the ranks to save.
        sys.exit(Stopped.exit_code)
    except ChildFailedError as error:
        # A negative code is a signal, with which torchrun ends the other ranks once the first has exited.
        codes = {failure.exitcode for failure in error.failures.values() if failure.exitcode > 0}
        if codes in ({Stopped.exit_code}, {InputError.exit_code}):
            sys.exit(codes.pop())
        raise


if __name__ == "__main__":
    main()
