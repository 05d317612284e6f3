"""The `ui` command. Run as a module, it opens a browser once the server answers."""

import os
import socket
import subprocess
import sys
import time
import webbrowser
from contextlib import suppress
from typing import NoReturn
from urllib.parse import urlsplit

_HOST, _MOST_SECONDS_TO_START = "127.0.0.1", 120


def serve_ui(port: int) -> NoReturn:
    """Becomes MLflow's UI, on loopback."""
    from logitproof.errors import InputError
    from logitproof.evidence.database import tracking_uri
    from logitproof.evidence.store import Store
    from logitproof.locations import workspace

    if (uri := tracking_uri()) and uri.startswith("http"):
        raise InputError("MLFLOW_TRACKING_URI names a server, which has its own UI; open that address, or unset it")
    store = Store(workspace())
    command = [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", store.client.tracking_uri]
    with suppress(FileNotFoundError):
        os.chdir(store.workspace)
    # MLflow's own first page shows no runs.
    address = f"http://{_HOST}:{port}/#/experiments/{store.experiment}/runs"
    print(f"The runs are at {address}\nPress Ctrl-C to stop the server.", flush=True)
    # Without TERM, Python does not fall back on a text browser.
    graphical = {name: value for name, value in os.environ.items() if name != "TERM"}
    quiet = subprocess.DEVNULL
    subprocess.Popen([sys.executable, "-P", "-m", __name__, address], env=graphical, stdout=quiet, stderr=quiet)
    # Its background jobs are for other uses of MLflow, and take several processes.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command += ["--host", _HOST, "--port", str(port), "--workers", "1"]
    if sys.platform == "win32":
        # There, exec would give the prompt back while the server runs on, and would split words at their spaces.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def _open_when_ready(address: str) -> None:
    server, deadline = os.getppid(), time.monotonic() + _MOST_SECONDS_TO_START
    while os.getppid() == server and time.monotonic() < deadline:
        with suppress(OSError):
            socket.create_connection((_HOST, urlsplit(address).port)).close()
            webbrowser.open(address)
            return
        time.sleep(0.5)


if __name__ == "__main__":
    _open_when_ready(sys.argv[1])
