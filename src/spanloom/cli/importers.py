"""The `import` commands, which accept the command lines of other training tools."""

from typing import Annotated, Any

from typer import Context, Option, Typer

from spanloom.cli.options import AsJson
from spanloom.cli.output import escape_controls, print_json_or_text, print_results
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError, suggest

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Turn another tool's command line into a recipe.")
RunNow = Annotated[bool, Option("--run", help="Convert the data and run the job, instead of printing the recipe.")]
_IGNORED_CEREBRAS_FLAGS = {  # by the reason that is shown to the user
    "it is for Cerebras hardware": (
        "cs_ip compile_dir multireplica appliance execution_strategy fabric_config_file credentials_path mgmt_address "
        "num_csx num_wgt_servers num_workers_per_csx debug_args_path mount_dirs python_paths transfer_processes"
    ),
    "hardware.devices or torchrun starts the processes": "dist_addr dist_backend init_method",
    "notes and warnings always go to standard error": "logging",
    "only the weights are ever loaded from a checkpoint outside the run": "is_pretrained_checkpoint",
}


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def cerebras(
    context: Context,
    params: Annotated[str, Option("--params", "-p", metavar="FILE", help="The Model Zoo's five-section YAML file.")],
    mode: Annotated[str, Option("--mode", "-m", metavar="train|eval|train_and_eval", help="What the job does.")],
    model_dir: Annotated[str | None, Option("--model_dir", "-o", metavar="DIR", help="The run's folder.")] = None,
    checkpoint: Annotated[str | None, Option("--checkpoint_path", metavar="MODEL", help="A model to load.")] = None,
    config: Annotated[str | None, Option(metavar="KEY", help="The top-level key of the YAML file to use.")] = None,
    cpu: Annotated[bool, Option("--cpu", "-cpu", help="Run on the CPU.")] = False,
    validate_only: Annotated[bool, Option("--validate_only", "--compile_only", help="Check, but don't train.")] = False,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="The tokenizer that prepared the data.")] = None,
    run: RunNow = False,
    as_json: AsJson = False,
) -> None:
    """Import a Cerebras Model Zoo job. Pass the flags of its run.py for T5."""
    from spanloom.compat.cerebras import import_cerebras

    job = import_cerebras(params, mode, model_dir, checkpoint, config, cpu, tokenizer, _ignored_flags(context.args))
    if validate_only and not run:
        terminal.print("Only the settings were checked. Add --run to check the data and the model too.")
    _print_or_run(job, run, as_json, validate_only)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def bert(context: Context, run: RunNow = False, as_json: AsJson = False) -> None:
    """Import a job for Google's BERT code. Pass the flags of run_pretraining.py and create_pretraining_data.py.

    TFRecords are not supported. Pass their source text as --input_file with --vocab_file, or a corpus as --corpus DIR.
    """
    from spanloom.compat.google_bert import import_bert

    _print_or_run(import_bert(context.args), run, as_json)


def _print_or_run(job: Any, run: bool, as_json: bool, validate_only: bool = False) -> None:
    """Print the recipe of an `ImportedJob`, or else run the job and print its results."""
    if not run:
        document = {"recipe": job.recipe, "ignored": job.ignored, "corpus": job.corpus}
        return print_json_or_text(as_json, document, escape_controls(job.text), end="")
    for setting, reason in job.ignored.items():
        terminal.print(f"Ignored {setting}: {reason}.")
    if results := job.execute(terminal, validate_only):
        print_results(as_json, results, f"{job.out}/model" if job.trains else None)
    else:
        print_json_or_text(as_json, {"valid": True}, "The job is valid. Nothing was trained.")


def _ignored_flags(extra_arguments: list[str]) -> dict[str, str]:
    """Map each flag that `cerebras` did not parse to the reason why it is ignored. An unknown flag is an error."""
    reasons = {f"--{flag}": reason for reason, flags in _IGNORED_CEREBRAS_FLAGS.items() for flag in flags.split()}
    # A word without a dash is the value of the flag before it, unless it comes first.
    flags = [word.partition("=")[0] for i, word in enumerate(extra_arguments) if word.startswith("-") or i == 0]
    for flag in flags:
        if flag not in reasons:
            known = [*reasons, "--model_dir", "--checkpoint_path", "--validate_only", "--run"]
            raise InputError(f"run.py has no flag {flag}. {suggest(flag, known, 0)}".strip())
    return {flag: reasons[flag] for flag in flags}
