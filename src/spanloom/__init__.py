"""Pre-train, fine-tune, score and export T5 and BERT from one recipe, without computing on padding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spanloom.errors import InputError, SpanloomError, Stopped, SweepFailed
from spanloom.progress import Progress
from spanloom.signals import require_posix
from spanloom.version import __version__

if TYPE_CHECKING:
    from spanloom.api.audit import audit
    from spanloom.api.compare import compare, report
    from spanloom.api.evaluate import evaluate
    from spanloom.api.export import export
    from spanloom.api.load import load
    from spanloom.api.plan import plan
    from spanloom.api.prepare import build_corpus, train_tokenizer
    from spanloom.api.run import run
    from spanloom.api.simulate import simulate
    from spanloom.launch.submission import submit
    from spanloom.serving.server import serve

__all__ = [
    "InputError",
    "Progress",
    "SpanloomError",
    "Stopped",
    "SweepFailed",
    "__version__",
    "audit",
    "build_corpus",
    "compare",
    "evaluate",
    "export",
    "load",
    "plan",
    "report",
    "run",
    "serve",
    "simulate",
    "submit",
    "train_tokenizer",
]

# A public function is imported on first use, because importing torch is slow. It is in api/NAME.py unless listed here.
_MODULES = {
    "build_corpus": "api.prepare",
    "report": "api.compare",
    "serve": "serving.server",
    "submit": "launch.submission",
    "train_tokenizer": "api.prepare",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'spanloom' has no attribute {name!r}")
    require_posix()
    return getattr(import_module("spanloom." + _MODULES.get(name, f"api.{name}")), name)


def __dir__() -> list[str]:
    return __all__
