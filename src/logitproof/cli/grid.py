"""`logitproof run`: Hydra's command line, for one job or a grid of them."""

import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import hydra
from omegaconf import DictConfig, OmegaConf

from logitproof.cli.composition import CommandSettings, plain
from logitproof.cli.exit_codes import BAD_INPUT, exit_code_of, gravest
from logitproof.cli.outcome import run_and_report
from logitproof.cli.overrides import offer_profiles, require_known_names, with_quoted_path
from logitproof.evidence.grids import close_grid, open_grid
from logitproof.evidence.store import Store
from logitproof.formats.validation import validated
from logitproof.locations import CONF, workspace
from logitproof.results.result import EXIT_CODES


def run_hydra(arguments: Sequence[str]) -> int:
    """The gravest exit code among the jobs. A job that fails stops no other."""
    home, arguments = workspace(), ["replay=false" if word == "--no-replay" else word for word in arguments]
    is_grid = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    require_known_names(arguments)
    offer_profiles(arguments)
    parent = open_grid(Store(home), arguments) if is_grid else None
    sys.argv = ["logitproof run", *(with_quoted_path(word, is_grid) for word in arguments)]
    OmegaConf.register_new_resolver("workspace", lambda: str(home), replace=True)
    # A launcher may run the jobs on other machines, so their exit codes come back as files in the workspace.
    if is_grid:
        (home / "cache").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home / "cache" if is_grid else None) as mailbox:

        def job(config: DictConfig) -> None:
            code = exit_code_of(partial(_run_job, config, parent))
            tempfile.mkdtemp(prefix=f"{code}-", dir=mailbox)

        try:
            hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()
            codes = []
        except SystemExit as stop:
            # Hydra has explained a bad override or a lost job and left with 1, which here would mean a failed check.
            codes = [BAD_INPUT if stop.code else 0]
        codes += [int(path.name.partition("-")[0]) for path in Path(mailbox).iterdir()]
    if parent:
        close_grid(Store(home), parent, whole=set(codes) <= set(EXIT_CODES.values()))
    return gravest(codes)


def _run_job(config: DictConfig, parent: str | None) -> int:
    return run_and_report(validated(CommandSettings, plain(config), "config"), parent=parent)
