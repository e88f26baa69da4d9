"""Freezes a recipe, so that it means the same on another machine and on another day."""

import logging
import os
from typing import Any

from spanloom.launch.settings import Cluster
from spanloom.metrics.custom import IMPORT_PATH
from spanloom.models.released import hub_name
from spanloom.planning.plan import Plan
from spanloom.recipe.document import Document, find_strings
from spanloom.recipe.keys import find_key
from spanloom.recipe.loading import resolve_values
from spanloom.recipe.schema import Recipe
from spanloom.storage.hub import HubModel
from spanloom.storage.stores import is_url

log = logging.getLogger(__name__)


def freeze_recipe(document: Document, plan: Plan | None, cluster: Cluster) -> dict[str, Any]:
    """Return the recipe's values for the cluster. With a plan, fill in defaults and pin hub models to commits."""
    values = plan.recipe.as_stored() if plan and plan.steps else resolve_values(document)
    model = values.get("model")
    model = dict(model) if isinstance(model, dict) else {"from": model}
    for key, value in model.items():
        name = hub_name(str(value or "")) if find_key(("model", key)).path == "model" else ""
        if plan and name and not is_url(name) and not os.path.isabs(name):  # noqa: PTH117
            model[key] = HubModel(name).pinned_name
    return values | {"model": model, "hardware": _freeze_hardware(values.get("hardware") or {}, cluster)}


def _freeze_hardware(hardware: dict[str, Any], cluster: Cluster) -> dict[str, Any]:
    """Name the accelerators that the job pays for, so that it fails if torch can't see them and does not use a CPU."""
    devices = cluster.devices
    if hardware.get("devices", 1) not in (1, devices):
        log.warning("hardware.devices is %s, but the cluster file gives the job %d.", hardware["devices"], devices)
    device = hardware.get("device") or "auto"
    requested = cluster.launcher.device
    if requested and device == "auto":
        device = requested
    elif requested and device != requested:
        log.warning("hardware.device is %s, so the job's %s devices will be idle.", device, requested.upper())
    return hardware | {"device": device, "devices": devices}


def local_inputs(recipe: Recipe) -> list[str]:
    """Return the local files, globs and folders that the recipe reads."""
    paths = []
    for keys, text in find_strings(recipe.as_written()):
        kind = find_key(keys).path
        if kind in ("model", "data"):
            paths.append(text)
        elif kind == "metric" and (match := IMPORT_PATH.fullmatch(text)):
            paths.append(match["module"])
    return list(dict.fromkeys(path for path in paths if path.startswith("/")))
