"""`submit`: check and fetch here, freeze the recipe, and hand a job for each run to the cluster."""

import logging
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from spanloom.api.plan import Planner
from spanloom.errors import InputError
from spanloom.estimates.accelerators import chips, find_machine
from spanloom.launch.freezing import frozen, local_inputs
from spanloom.launch.jobs import RECIPE, Job, Record, records, write_record
from spanloom.launch.kubernetes import KubernetesLauncher
from spanloom.launch.managing import launcher_for
from spanloom.launch.settings import Cluster, read_cluster
from spanloom.models.released import hub_name
from spanloom.planning.plan import Plan
from spanloom.progress import SILENT, Progress
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, load_recipe, parse_recipe, to_yaml
from spanloom.recipe.overrides import Overrides, apply_overrides
from spanloom.recipe.schema import Recipe
from spanloom.recipe.sweeps import Member
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.runs.sweeps import SweepFolder
from spanloom.sources.lookup import find_tokenizer
from spanloom.storage.files import expand_user, write_lines
from spanloom.storage.hub import HubModel
from spanloom.storage.stores import is_url, without_credentials
from spanloom.sweeps.members import find_members, listed, placed, standing_in

log = logging.getLogger(__name__)
Address = str | os.PathLike[str]


def submit(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    to: Address,
    out: Address,
    dry_run: bool = False,
    only: Collection[str] = (),
    progress: Progress = SILENT,
) -> list[Record]:
    """Run `recipe` on the cluster that the file `to` describes. A sweep becomes a job for each member.

    Returns each job's name, its file and its plan; and, unless this is a `dry_run`, its ids.
    """
    overrides = overrides if isinstance(overrides, str | dict) else list(overrides)
    cluster, out = _cluster(to), _absolute(out)
    launcher, sweep = launcher_for(cluster), SweepFolder(out)
    launcher.check(Job(out))
    members = find_members(recipe, overrides, only)
    recipes, jobs = dict[str, Recipe](), list[tuple[Member, Job, Record]]()
    for member in members or [Member("", {}, load_recipe(recipe, overrides)[1])]:
        place = sweep.place(member.name) if members else out
        if cluster.price_per_hour is not None:
            apply_overrides(member.document, {"hardware.price_per_hour": cluster.price_per_hour})
        document = placed(member, sweep).document
        archive = parse_recipe(document).checkpoints.archive
        job = Job(place, inputs=local_inputs(document), archive=archive.to if archive else None)
        launcher.check(job)
        _require_usable(place)
        if member.after and cluster.kubernetes and not (is_url(out) or Path(out).parent.exists()):
            raise InputError(
                f"{member.name} waits for {member.after}, whose end can't be seen from here. Mount the volume of "
                f"{out}, or put --out in a bucket."
            )
        can_start = not member.after or bool(sweep.results_of(member.after))
        as_planned = replace(member, document=document, after=None) if can_start else member
        plan, estimate = _planned(as_planned, recipes, cluster, job, progress)
        values = frozen(document, plan if can_start else None, cluster.place.nodes * cluster.place.per_node)
        jobs.append((member, replace(job, recipe=to_yaml(values) + "\n"), {"plan": estimate, "sweep": members and out}))
    if members and not dry_run and (is_url(out) or Path(out).parent.exists() or cluster.slurm):
        sweep.require_usable()
        sweep.add([listed(placed(member, sweep)) for member in members])

    results = dict[str, Record]()
    for member, job, about in jobs:
        before = member.after and not sweep.results_of(member.after) and results.get(member.after, {"ids": []})
        if members and not dry_run and sweep.results_of(member.name):
            log.info("%s is finished.", member.name)
        elif before and not dry_run and not (launcher.CAN_WAIT and before["ids"]):
            log.warning("%s starts from %s. Submit again once that has finished.", member.name, member.after)
        else:
            results[member.name] = _hand_over(
                replace(job, after=before["ids"] if before else ()), cluster, about, dry_run
            )
    return list(results.values())


def submit_corpus(
    files: Sequence[str],
    validation: Sequence[str],
    tokenizer: str,
    flags: Sequence[str],
    *,
    to: Address,
    out: Address,
    parts: int,
    dry_run: bool = False,
) -> Record:
    """`flags` are the other options of `spanloom corpus`."""
    if not 1 <= parts <= 10_000:
        raise InputError("--parts must be between 1 and 10,000.")
    cluster, files, validation = _cluster(to), list(map(_absolute, files)), list(map(_absolute, validation))
    find_tokenizer(tokenizer)
    is_on_hub = not is_url(name := hub_name(tokenizer)) and not expand_user(tokenizer).exists()
    tokenizer = HubModel(name).pinned_name if is_on_hub else _absolute(tokenizer)
    arguments = ["corpus", *files, f"--tokenizer={tokenizer}", *(f"--validation={own}" for own in validation), *flags]
    inputs = [path for path in (*files, *validation, tokenizer) if path.startswith("/")]
    job = Job(_absolute(out), None, arguments, parts, inputs)
    launcher_for(cluster).check(job)
    return _hand_over(job, cluster, {"plan": None, "sweep": None}, dry_run)


def _cluster(file: Address) -> Cluster:
    """On Slurm the nodes see this very installation, unless the file brings another."""
    cluster = read_cluster(file)
    if (own := cluster.slurm) and not own.container and "python" not in own.model_fields_set:
        return cluster.model_copy(update={"slurm": own.model_copy(update={"python": sys.executable})})
    return cluster


def _absolute(out: Address) -> str:
    return without_credentials(str(out)).rstrip("/") if is_url(out) else os.path.abspath(expand_user(out))  # noqa: PTH100


def _require_usable(out: str) -> None:
    if not is_url(out) and not ((folder := RunFolder(Path(out))).exists or folder.is_evaluation):
        require_unused(folder.path)


def _planned(
    member: Member, recipes: dict[str, Recipe], cluster: Cluster, job: Job, progress: Progress
) -> tuple[Plan | None, dict[str, Any] | None]:
    """The checks of a run, which also fetch all that it names; and its estimate, if the hardware is in the table."""
    place, table = cluster.place, chips()
    mounts = cluster.kubernetes.volumes if cluster.kubernetes else ()
    for mount in (
        own for own in mounts if not Path(own).exists() and any(Path(x).is_relative_to(own) for x in job.inputs)
    ):
        log.warning("%s is not mounted here, so the recipe's data is not checked and nothing is pinned.", mount)
        return None, None
    devices = place.nodes * place.per_node
    named = cluster.accelerator or (cluster.slurm and cluster.slurm.gpus.rpartition(":")[0]) or ""
    name = f"{devices}x{named}" if named else cluster.cloud and cluster.cloud.accelerators
    machine = None
    try:
        machine = find_machine(name, table) if name else None
    except InputError as error:
        log.warning("There is no planned cost. %s", error)
    if machine and cluster.cloud and not named:
        machine = machine._replace(devices=machine.devices * place.nodes)
    planner = Planner(table, machine, False, None, progress)
    try:
        document: Document = standing_in(member, recipes)
    except InputError:
        log.warning("%s is not checked, since %s is neither finished nor among these jobs.", member.name, member.after)
        return None, None
    recipes[member.name] = (plan := planner.checked(document)).recipe
    try:
        estimate = planner.estimate(plan) if machine else None
    except InputError as error:
        log.warning("There is no planned cost. %s", error)
        return plan, None
    if estimate and not estimate["memory"]["fits"]:
        raise InputError(f"{member.name or 'The model'} won't fit on {name}. {estimate['memory']['advice']}")
    return plan, estimate


def _hand_over(job: Job, cluster: Cluster, about: Record, dry_run: bool) -> Record:
    launcher = launcher_for(cluster)
    text = launcher.job_file(job)
    record: Record = {"name": job.name, "out": job.out, "parts": job.parts, "ids": []} | about
    if dry_run:
        return record | {"file": text, "recipe": job.recipe}
    if isinstance(launcher, KubernetesLauncher):
        cluster = cluster.model_copy(update={"kubernetes": launcher.pinned()})
    for earlier in (own for own in records() if own["name"] == job.name):
        if (status := launcher_for(Cluster(**earlier["cluster"])).status(earlier)).is_live:
            log.warning("%s is %s already, and is left as it is.", job.name, status.state)
            return earlier
    if job.recipe:
        write_lines(job.folder / RECIPE, [job.recipe.rstrip("\n")])
    write_lines(job.folder / launcher.FILE, [text])
    record |= {"submitted": datetime.now(UTC).isoformat(timespec="microseconds")}
    record |= {
        "cluster": cluster.model_dump(
            exclude_none=True, exclude={name: {"env"} for name in ("slurm", "kubernetes", "cloud")}
        )
    }
    write_record(record)  # before the cluster has it, so that no job is ever running unlisted
    record["ids"] = launcher.submit(job, job.folder / launcher.FILE)
    write_record(record)
    return record
