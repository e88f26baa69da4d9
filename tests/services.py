"""Starts S3 and GCS emulators on loopback, and sets up their clients so that they contact no other host."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

CLOSED_PORT_URL = "http://127.0.0.1:9"
CLIENT_SETTINGS = {
    "AWS_ENDPOINT_URL": CLOSED_PORT_URL,
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "not-to-be-seen",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": CLOSED_PORT_URL,
    "FSSPEC_GS": '{"token": "anon", "project": "test"}',
    "FSSPEC_GCS": '{"token": "anon", "project": "test"}',
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "RCLONE_CONFIG": os.devnull,
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": CLOSED_PORT_URL,
    "WANDB_ERROR_REPORTING": "false",
}


def find_program(name):
    """Find a program on the PATH, or where `make services` installs it."""
    folders = [str(Path(sys.prefix, env, "bin")) for env in ("servers", "programs", "sky", "readers")]
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *folders, "/usr/sbin"]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(*command, port):
    """Start a server, yield its URL once it accepts connections on `port`, and kill it afterwards."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, f"{command[0]} has exited"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _send_request(url, method, body=b""):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}, method=method)).close()


@contextmanager
def s3_server(program):
    """Run moto with one bucket, named `bucket`, and yield its URL."""
    port = free_port()
    with run_server(program, "-H", "127.0.0.1", "-p", str(port), port=port) as url:
        _send_request(f"{url}/bucket", "PUT")
        yield url


@contextmanager
def gcs_server(program):
    """Run the GCS emulator with one bucket, named `bucket`, and yield its URL."""
    port = free_port()
    with run_server(program, "start", "-H", "127.0.0.1", "--port", str(port), "--in-memory", port=port) as url:
        _send_request(f"{url}/storage/v1/b?project=test", "POST", b'{"name": "bucket"}')
        yield url
