import os
import signal
import subprocess
import time
from urllib.request import urlopen

from logitproof.evidence.store import Store
from tests.tiny import LOGITPROOF, free_port


def test_the_browser_is_sent_to_the_runs_once_they_are_served(fresh):
    port, browser = free_port(), fresh / "browser"
    browser.write_text('#!/bin/sh\necho "$1" > part && mv part opened\n')
    browser.chmod(0o755)
    options = {"env": os.environ | {"BROWSER": "./browser"}, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([LOGITPROOF, "ui", "--port", str(port)], text=True, **options) as server:
        try:
            address = server.stdout.readline().split()[-1]
            for _ in range(1200):
                if server.poll() is None and not (fresh / "opened").exists():
                    time.sleep(0.1)
            assert (fresh / "opened").read_text().strip() == address
            assert urlopen(address).status == 200
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert address == f"http://127.0.0.1:{port}/#/experiments/{Store(fresh).experiment}/runs"
