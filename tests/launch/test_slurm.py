"""Tests against a real Slurm cluster with one node."""

import json
import os
import pty
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import spanloom
from spanloom.corpus.folder import Corpus
from spanloom.launch.job_control import cancel_jobs, list_jobs, logs_command
from spanloom.launch.submission import submit_corpus
from tests.helpers import json_lines, prose, write_files
from tests.launch.clusters import run_command, slurm_cluster, wait_until

pytestmark = pytest.mark.slow

SHELL_METACHARACTERS = 'it\'s $(touch hit) `touch hit`; "a" #b'
# A metric that sends the job its time-limit warning in the middle of the first validation.
SIGNALLING_METRIC = """
import os, pathlib, subprocess, time

def warned(targets, predictions):
    marker = pathlib.Path(__file__).with_name("warned")
    if len(targets) > 2 and not marker.exists():
        marker.write_text("".join(os.environ[name] for name in ("NOTE", "HF_HUB_OFFLINE", "SET_UP", "INSIDE")))
        subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
        time.sleep(2)
    return 1
"""


@pytest.fixture(scope="module", autouse=True)
def _slurm():
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch, slurm_cluster(Path(name), patch):
        yield


def final_states():
    """Return the state of each job, or False while any is live."""
    jobs = list_jobs()
    return not any(job["live"] for job in jobs) and [job["state"] for job in jobs]


@pytest.mark.long
@pytest.mark.parametrize("restart_mode", [{"processes": 2}, {"chain": 3}], ids=["requeued", "chained"])
def test_a_job_near_its_time_limit_saves_restarts_and_finishes(recipe, cluster, tmp_path, monkeypatch, restart_mode):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "warning.py").write_text(SIGNALLING_METRIC)
    settings = {
        "partition": "main",
        "time": "1h",
        "env": {"NOTE": SHELL_METACHARACTERS, "GLOO_SOCKET_IFNAME": "lo"},
        "cpus_per_process": 1,
    }
    settings |= {"setup": "export SET_UP=2", "container": "env INSIDE=3", "options": ["--comment='a b'"]}
    to = cluster(slurm=settings | restart_mode | {"python": sys.executable})
    out = tmp_path / SHELL_METACHARACTERS
    overrides = ["tasks.kinds.metrics=[accuracy, warning.py:warned]"]
    (job,) = spanloom.submit(recipe, overrides, to=to, out=out)
    assert "Comment=a b" in run_command("scontrol", "show", "job", job["ids"][0])
    assert spanloom.submit(recipe, overrides, to=to, out=out)[0]["ids"] == job["ids"]
    recipe.unlink()

    states = wait_until(final_states)
    log = run_command(*logs_command(str(out), follow=False))
    assert states == ["completed"], log
    assert "Stopped at step 5" in log and "Resuming from step 5 of 12" in log
    assert [line["step"] for line in json_lines(out / "train.jsonl")] == list(range(1, 13))
    assert json.loads((out / "results.json").read_text())["devices"] == restart_mode.get("processes", 1)
    assert (tmp_path / "warned").read_text() == SHELL_METACHARACTERS + "123" and not (tmp_path / "hit").exists()


def test_a_sweep_is_a_job_for_each_member_and_cancelling_ends_them_all(recipe, cluster, tmp_path):
    sweep = "sweep={variants: {first: {}, second: {after: first}}}"
    to = cluster(slurm={"options": ["--hold"], "chain": 2})
    first, second = spanloom.submit(recipe, [sweep], to=to, out=tmp_path / "sweep")
    assert f"afterok:{first['ids'][0]}" in run_command("scontrol", "show", "job", second["ids"][0])
    assert [job["state"] for job in list_jobs()] == ["pending"] * 2
    assert cancel_jobs([str(tmp_path / "sweep")]) == [first["name"], second["name"]]
    assert wait_until(final_states) == ["cancelled"] * 2


def test_a_corpus_is_an_array_of_shards(cluster, tiny_model, tmp_path):
    texts = prose(200)
    write_files(tmp_path, {f"text-{n}.jsonl": [{"text": text} for text in texts[n::2]] for n in (0, 1)})
    files = [str(tmp_path / "text-*.jsonl")]
    to = cluster(slurm={})
    submit_corpus(to, parts=2, files=files, tokenizer=str(tiny_model), out=tmp_path / "remote")
    spanloom.build_corpus(files, tokenizer=tiny_model, out=tmp_path / "local")
    assert wait_until(final_states) == ["completed"]
    assert Corpus(tmp_path / "remote").fingerprint("train") == Corpus(tmp_path / "local").fingerprint("train")


def test_a_command_typed_in_the_shell_of_srun_runs_alone_unless_it_is_another_srun(tmp_path):
    (tmp_path / "size.py").write_text(
        "import sys\n"
        "from spanloom.devices.ranks import Ranks, ranks_from_launcher\n"
        "print((ranks_from_launcher() or Ranks()).size, file=open(sys.argv[1], 'a'))\n"
    )
    python = f"{sys.executable} {tmp_path}/size.py {tmp_path}"
    controller, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    subprocess.run(f"srun --ntasks=2 --pty {python}/direct".split(), timeout=60, **streams)
    typed = f"{python}/typed; srun --overlap --ntasks=2 {python}/nested; exit\n"
    with subprocess.Popen(["srun", "--ntasks=2", "--pty", "bash", "--norc"], **streams) as shell:
        screen = b""
        while b"bash-" not in screen:  # srun discards what is typed before the prompt.
            screen += os.read(controller, 4096)
        os.write(controller, typed.encode())
        shell.wait(60)
    os.close(controller)
    os.close(terminal)
    sizes = {name: (tmp_path / name).read_text().split() for name in ("direct", "typed", "nested")}
    assert sizes == {"direct": ["2", "2"], "typed": ["1"], "nested": ["2", "2"]}
