"""Implements `submit`: checks a recipe and downloads its inputs locally, freezes it, and submits a job per run."""

import logging
import os
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from spanloom.api.plan import Estimate, Planner
from spanloom.errors import InputError
from spanloom.estimates.accelerators import chips, find_machine
from spanloom.launch.frozen_recipe import freeze_recipe, local_inputs
from spanloom.launch.job_control import launcher_of
from spanloom.launch.jobs import RECIPE_FILE, RECORD_FILE, Job, JobRecord, read_records
from spanloom.launch.pinned_data import DataPinner
from spanloom.launch.settings import SECTIONS, Cluster, read_cluster
from spanloom.models.released import hub_name
from spanloom.planning.plan import Plan
from spanloom.progress import SILENT, Progress
from spanloom.recipe.loading import RecipeSource, load_recipe, parse_recipe, to_yaml
from spanloom.recipe.overrides import Overrides, apply_overrides
from spanloom.recipe.schema import Recipe
from spanloom.recipe.sweeps import Member
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.runs.sweeps import SweepFolder
from spanloom.sources.lookup import find_tokenizer
from spanloom.storage.files import expand_user, write_json, write_lines
from spanloom.storage.formats import FORMAT_HEADER
from spanloom.storage.hub import HubModel
from spanloom.storage.stores import is_url, reject_credentials
from spanloom.sweeps.members import find_members, planning_document, resolve_after, sweep_entry

log = logging.getLogger(__name__)
PathOrUrl = str | os.PathLike[str]


def submit(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    to: PathOrUrl,
    out: PathOrUrl,
    dry_run: bool = False,
    only: Collection[str] = (),
    progress: Progress = SILENT,
) -> list[JobRecord]:
    """Run a recipe on a cluster, and return a record of each job. A sweep becomes one job per member.

    A record has the job's `name`, `out`, `ids` and `plan`. In a dry run it also has the job's `file` and `recipe`.

    Args:
        recipe: A recipe file, a shipped recipe's name, a mapping, or the folder of a run or sweep.
        overrides: Changes to the recipe, as "key=value" strings or a mapping.
        to: The cluster file, which describes Slurm, Kubernetes or a cloud.
        out: The output folder as the cluster sees it, or a URL. Submitting to it again resumes the run.
        dry_run: Check the recipe and render the job files, but submit nothing.
        only: Glob patterns that select members of a sweep by name. Default: all members.
        progress: Receives progress updates while the data is checked.
    """
    overrides = overrides if isinstance(overrides, str | dict) else list(overrides)
    cluster = read_cluster(to)
    out = _absolute_location(out)
    cluster.launcher.check(Job(out))
    sweep = SweepFolder(out)
    members = find_members(recipe, overrides, only)
    is_out_visible = is_url(out) or Path(out).parent.exists()

    # Check every job before submitting any. A plain recipe is treated as a single unnamed member.
    checked_recipes: dict[str, Recipe] = {}
    jobs = []
    pinner = DataPinner()
    for member in members or [Member("", {}, load_recipe(recipe, overrides)[1])]:
        if cluster.price_per_hour is not None:
            apply_overrides(member.document, {"hardware.price_per_hour": cluster.price_per_hour})
        member = replace(member, document=pinner.pin_recipe(member.document))
        document = resolve_after(member, sweep).document
        job = _checked_job(parse_recipe(document), sweep.address_of(member.name) if members else out, cluster)
        if member.after and cluster.kubernetes and not is_out_visible:
            advice = f"Mount the volume of {out}, or put --out in a bucket."
            raise InputError(f"{member.name} waits for {member.after}, whose results are not visible here. {advice}")
        can_start = not member.after or bool(sweep.results_of(member.after))
        to_plan = replace(member, document=document, after=None) if can_start else member
        plan, estimate = _plan_member(to_plan, checked_recipes, cluster, job, progress)
        frozen = freeze_recipe(document, plan if can_start else None, cluster)
        jobs.append((member, replace(job, recipe=to_yaml(frozen) + "\n"), estimate))
    if members and not dry_run and (is_out_visible or cluster.slurm):
        sweep.require_usable()
        sweep.add([sweep_entry(resolve_after(member, sweep)) for member in members])

    records: dict[str, JobRecord] = {}
    for member, job, estimate in jobs:
        must_wait = member.after and not sweep.results_of(member.after)
        if must_wait and member.after in records:
            job = replace(job, after_ids=records[member.after]["ids"])
        if members and not dry_run and sweep.results_of(member.name):
            log.info("%s is finished.", member.name)
        elif must_wait and not dry_run and not (cluster.slurm and job.after_ids):
            log.warning("%s starts from %s. Submit again once that has finished.", member.name, member.after)
        else:
            records[member.name] = _submit_job(job, cluster, dry_run, plan=estimate, sweep=out if members else None)
    return list(records.values())


def submit_corpus(to: PathOrUrl, parts: int, dry_run: bool = False, **options: Any) -> JobRecord:
    """Build a corpus on a cluster, as `parts` jobs. `options` are the arguments of `spanloom.build_corpus`."""
    if options.get("shard"):
        raise InputError("With --to, each job gets its --shard automatically. Set the number of jobs with --parts.")
    if not 1 <= parts <= 10_000:
        raise InputError("--parts must be between 1 and 10,000.")
    cluster = read_cluster(to)
    pinner = DataPinner()
    files = [pinner.pin(_absolute_location(path)) for path in options["files"]]
    validation = [pinner.pin(_absolute_location(path)) for path in options.get("validation") or ()]
    tokenizer = options["tokenizer"]
    find_tokenizer(tokenizer)  # Fail here rather than in the queue, and fill the cache.
    is_on_hub = not is_url(hub_name(tokenizer)) and not expand_user(tokenizer).exists()
    tokenizer = HubModel(hub_name(tokenizer)).pinned_name if is_on_hub else _absolute_location(tokenizer)
    arguments = ["corpus", *files, f"--tokenizer={tokenizer}", *(f"--validation={path}" for path in validation)]
    for name in ("field", "documents", "normalizer", "held_out", "workers", "encoding"):
        if options.get(name) is not None:
            arguments.append(f"--{name.replace('_', '-')}={options[name]}")
    arguments += [f"--{name.replace('_', '-')}" for name in ("keep_duplicates", "skip_broken") if options.get(name)]
    inputs = [path for path in (*files, *validation, tokenizer) if path.startswith("/")]
    job = Job(_absolute_location(options["out"]), corpus_arguments=arguments, parts=parts, inputs=inputs)
    cluster.launcher.check(job)
    return _submit_job(job, cluster, dry_run, plan=None, sweep=None)


def _absolute_location(path: PathOrUrl) -> str:
    return reject_credentials(str(path)).rstrip("/") if is_url(path) else os.path.abspath(expand_user(path))  # noqa: PTH100


def _checked_job(recipe: Recipe, out: str, cluster: Cluster) -> Job:
    """Return the job, still without its frozen recipe, after checking that it can read its inputs and write `out`."""
    archive = recipe.checkpoints.archive
    job = Job(out, inputs=local_inputs(recipe), archive=archive.to if archive else None)
    cluster.launcher.check(job)
    folder = RunFolder(Path(out))
    if not (is_url(out) or folder.exists or folder.is_evaluation):
        require_unused(folder.path)
    return job


def _plan_member(
    member: Member, checked_recipes: dict[str, Recipe], cluster: Cluster, job: Job, progress: Progress
) -> tuple[Plan | None, Estimate | None]:
    """Check the member, download its inputs and add it to `checked_recipes`. Estimate it if the chip is known."""
    for mount in cluster.kubernetes.volumes if cluster.kubernetes else ():
        if not Path(mount).exists() and any(Path(path).is_relative_to(mount) for path in job.inputs):
            log.warning("%s is not mounted here, so the recipe's data is not checked and no model is pinned.", mount)
            return None, None
    table = chips()
    chip = cluster.accelerator or (cluster.slurm and cluster.slurm.gpus.rpartition(":")[0])
    machine_name = f"{cluster.devices}x{chip}" if chip else cluster.cloud and cluster.cloud.accelerators
    machine = None
    try:
        machine = find_machine(machine_name, table) if machine_name else None
    except InputError as error:
        log.warning("The cost cannot be estimated. %s", error)
    if machine and cluster.cloud and not chip:  # cloud.accelerators describes one node.
        machine = machine._replace(devices=machine.devices * cluster.cloud.nodes)
    planner = Planner(table, machine, measure=False, utilization=None, progress=progress)
    try:
        document = planning_document(member, checked_recipes)
    except InputError:
        log.warning("%s is not checked, since %s is neither finished nor among these jobs.", member.name, member.after)
        return None, None
    plan = planner.checked(document)
    checked_recipes[member.name] = plan.recipe
    try:
        estimate = planner.estimate(plan) if machine else None
    except InputError as error:
        log.warning("The cost cannot be estimated. %s", error)
        return plan, None
    if estimate and not estimate["memory"]["fits"]:
        raise InputError(f"{member.name or 'The model'} won't fit on {machine_name}. {estimate['memory']['advice']}")
    return plan, estimate


def _submit_job(job: Job, cluster: Cluster, dry_run: bool, **extra_fields: object) -> JobRecord:
    """Write the job's files, submit it and return its record. If it is already live, return the existing record."""
    launcher = cluster.launcher
    text = launcher.render(job)
    record: JobRecord = {"name": job.name, "out": job.out, "parts": job.parts, "ids": []} | extra_fields
    if dry_run:
        return record | {"file": text, "recipe": job.recipe}
    if cluster.kubernetes:
        cluster = cluster.model_copy(update={"kubernetes": cluster.kubernetes.pin_context()})
    for existing in read_records():
        if existing["name"] == job.name and (status := launcher_of(existing).status(existing)).is_live:
            log.warning("%s is already %s, so it is not submitted again.", job.name, status.state)
            return existing
    if job.recipe:
        write_lines(job.folder / RECIPE_FILE, [job.recipe.rstrip("\n")])
    write_lines(job.folder / launcher.JOB_FILE, [text])
    record["submitted"] = datetime.now(UTC).isoformat(timespec="microseconds")
    record["cluster"] = cluster.model_dump(exclude_none=True, exclude={section: {"env"} for section in SECTIONS})
    write_json(job.folder / RECORD_FILE, FORMAT_HEADER | record)  # Write first, so that no job ever runs unlisted.
    record["ids"] = launcher.submit(job, job.folder / launcher.JOB_FILE)
    write_json(job.folder / RECORD_FILE, FORMAT_HEADER | record)
    return record
