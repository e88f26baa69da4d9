"""Starts a real Slurm cluster and a real Kubernetes API server on loopback."""

import getpass
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.conftest import require_program
from tests.services import free_port, run_server


def run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert not process.returncode, process.stderr
    return process.stdout


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out while waiting for the condition"
        time.sleep(0.2)
    return result


@contextmanager
def slurm_cluster(folder, patch):
    """Run one Slurm node that claims four CPUs. The path of `folder` must be short, because it holds a socket."""
    host = socket.gethostname().partition(".")[0]
    user = getpass.getuser()
    ports = (free_port(), free_port())
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": user,
        "SlurmdUser": user,
        "SlurmctldPort": ports[0],
        "SlurmdPort": ports[1],
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={folder}/socket,cred_expire=5",  # A requeued job waits cred_expire seconds.
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000",
        "PartitionName": "main Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    run_command(require_program("mungekey"), "--create", f"--keyfile={folder}/key")
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack:
        munge = [require_program("munged"), "--foreground", "--force", f"--socket={folder}/socket", *files]
        munge_process = stack.enter_context(subprocess.Popen(munge, stderr=subprocess.DEVNULL))
        stack.callback(munge_process.terminate)
        wait_until((folder / "socket").exists)
        for name, port in zip(("slurmctld", "slurmd"), ports, strict=True):
            stack.enter_context(run_server(require_program(name), "-D", "-c", port=port))
        wait_until(lambda: "idle" in run_command("sinfo", "--noheader"))
        stack.callback(wait_until, lambda: not run_command("squeue", "--noheader"))
        stack.callback(run_command, "scancel", f"--user={user}")
        yield


@contextmanager
def kubernetes_api(folder, patch):
    """Run an API server without controllers: it validates and stores manifests, but starts no pods."""
    kubectl = require_program("kubectl")
    etcd_port, peer_port, port = (free_port() for _ in range(3))
    patch.setenv("PATH", kubectl.rpartition("/")[0], prepend=":")
    patch.setenv("KUBECONFIG", str(folder / "config"))
    patch.setenv("KUBECACHEDIR", str(folder / "cache"))
    run_command(require_program("openssl"), "genrsa", "-out", folder / "key", "2048")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    etcd = [f"--{kind}-client-urls=http://127.0.0.1:{etcd_port}" for kind in ("listen", "advertise")]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peer_port}", f"--data-dir={folder}/etcd"]
    options = {
        "etcd-servers": f"http://127.0.0.1:{etcd_port}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
    }
    with (
        run_server(require_program("etcd"), *etcd, port=etcd_port),
        run_server(
            require_program("kube-apiserver"), *(f"--{key}={value}" for key, value in options.items()), port=port
        ),
    ):
        ca_flag = f"--certificate-authority={folder}/apiserver.crt"
        run_command(kubectl, "config", "set-cluster", "local", f"--server=https://127.0.0.1:{port}", ca_flag)
        run_command(kubectl, "config", "set-credentials", "admin", "--token=secret")
        run_command(kubectl, "config", "set-context", "local", "--cluster=local", "--user=admin")
        readiness_probe = [kubectl, "--context=local", "get", "--raw=/readyz"]
        wait_until(lambda: subprocess.run(readiness_probe, capture_output=True).returncode == 0)
        yield
