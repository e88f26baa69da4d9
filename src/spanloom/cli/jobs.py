"""The `submit` and `jobs` commands, for runs on a cluster."""

import subprocess
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import spanloom
from spanloom.cli.estimates import format_time_and_cost
from spanloom.cli.options import AsJson, DryRun, Only, Overrides, RecipeName
from spanloom.cli.output import escape_controls, format_table, print_json, print_json_or_text
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage the jobs submitted from this machine.")


def submit(
    recipe: RecipeName,
    to: Annotated[str, Option(metavar="CLUSTER.yaml", help="A file describing a Slurm, Kubernetes or cloud cluster.")],
    out: Annotated[str, Option(metavar="DIR", help="The run's folder on the cluster, or a URL.")],
    overrides: Overrides = None,
    dry_run: DryRun = False,
    only: Only = None,
    as_json: AsJson = False,
) -> None:
    """Run a recipe on a cluster. It is checked here, and its defaults and hub files are pinned. Repeat to resume."""
    jobs = spanloom.submit(recipe, overrides or [], to=to, out=out, dry_run=dry_run, only=only or [], progress=terminal)
    print_submitted_jobs(as_json, jobs)


def print_submitted_jobs(as_json: bool, jobs: list[dict[str, Any]]) -> None:
    if as_json:
        return print_json({"jobs": jobs})
    for job in jobs:
        if "file" in job:  # This is a dry run.
            print(escape_controls(job["file"]), end="\n\n")
        else:
            print(escape_controls(f"Submitted {job['name']} as {', '.join(job['ids'])}. It writes to {job['out']}"))
        if plan := job["plan"]:
            terminal.print(
                f"{job['name']} is estimated at {format_time_and_cost(plan)}, on {plan['hardware']['name']}: "
                f"extrapolated from {plan['basis']['train.seconds'][1]}."
            )
    plans = [job["plan"] for job in jobs if job["plan"]]
    if jobs and not plans and jobs[0].get("recipe"):
        terminal.print("To get a time and cost estimate, set `accelerator` in the cluster file.")
    if len(plans) > 1:
        costs = [plan["cost"] for plan in plans]
        total = {"seconds": sum(plan["seconds"] for plan in plans), "cost": None if None in costs else sum(costs)}
        terminal.print(f"Total: {format_time_and_cost(total)}.")


@app.command("list")
def _list(as_json: AsJson = False) -> None:
    """List the submitted jobs and their states."""
    from spanloom.launch.job_control import list_jobs

    jobs = list_jobs()
    rows = [["name", "on", "state", "submitted", "out"]]
    for job in jobs:
        submitted = job["submitted"][:16].replace("T", " ")  # an ISO timestamp, cut to the minute
        rows.append([job["name"], job["on"], job["state"], f"{submitted} UTC", job["out"]])
    print_json_or_text(as_json, {"jobs": jobs}, format_table(rows) if jobs else "No job has been submitted from here.")


@app.command()
def logs(
    job: Annotated[str, Argument(metavar="JOB", help="A job's name, id or --out folder.")],
    follow: Annotated[bool, Option("--follow", help="Keep printing new output as it arrives.")] = False,
) -> None:
    """Print a job's output."""
    from spanloom.launch.job_control import logs_command

    raise Exit(1 if subprocess.run(logs_command(job, follow), check=False).returncode else 0)


@app.command()
def cancel(
    names: Annotated[list[str] | None, Argument(metavar="JOB", help="Job names, ids or --out folders.")] = None,
    all_jobs: Annotated[bool, Option("--all", help="Cancel every active job.")] = False,
    as_json: AsJson = False,
) -> None:
    """Cancel jobs and free their machines. What they have saved is kept."""
    from spanloom.launch.job_control import cancel_jobs

    if bool(names) == all_jobs:
        raise InputError("Either name the jobs to cancel, or pass --all.")
    cancelled = cancel_jobs(names or [])
    text = "\n".join(f"{name} is cancelled." for name in cancelled) or "No job is active."
    print_json_or_text(as_json, {"cancelled": cancelled}, text)
