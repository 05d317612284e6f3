"""Runs real servers on loopback."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

from logitproof import api
from logitproof.engines.registry import ServerSettings
from logitproof.formats.conf import read_conf


def settings_for(url):
    return ServerSettings.model_validate(read_conf("backend", "server") | {"url": url})


@contextmanager
def running(command, port, health, **variables):
    """Yields the server's address once its route `health` answers."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}{health}"):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            # A server of several models stops its own processes first.
            server.terminate()


def verify_loaded(url, loaded, model=None, **options):
    """Makes the server load a model, and verifies it as that one or as another."""
    with settings_for(url).serving(loaded) as served:
        return api.verify(model or loaded, engine=f"{url}#{served.model}", **options)
