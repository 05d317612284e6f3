"""`logitproof run`: Hydra's command line, for one job or a grid of them."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from logitproof.cli.composition import CommandSettings, plain
from logitproof.cli.exit_codes import BAD_INPUT, exit_code_of, gravest
from logitproof.cli.outcome import report, run_logged
from logitproof.cli.overrides import offer_profiles, require_known_names, with_quoted_path
from logitproof.evidence.figures import figures_of
from logitproof.evidence.grids import GridJob, close_grid, open_grid
from logitproof.evidence.store import Store
from logitproof.formats.files import read_json_object, write_json
from logitproof.formats.validation import validated
from logitproof.locations import CONF, cache_folder, workspace


def run_hydra(arguments: Sequence[str]) -> int:
    """Returns the gravest exit code among the jobs. A job that fails stops no other."""
    store, arguments = Store(workspace()), ["replay=false" if word == "--no-replay" else word for word in arguments]
    is_grid = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    require_known_names(arguments)
    offer_profiles(arguments)
    only_prints = bool({"-h", "--help", "--hydra-help", "-c", "--cfg", "-i", "--info"} & set(arguments))
    parent = open_grid(store, arguments) if is_grid and not only_prints else None
    sys.argv = ["logitproof run", *(with_quoted_path(word, is_grid) for word in arguments)]
    home, ended = str(store.workspace), False
    OmegaConf.register_new_resolver("workspace", lambda: home, replace=True)
    # A launcher may run the jobs on other machines, so their outcomes come back as files in the workspace.
    with tempfile.TemporaryDirectory(dir=cache_folder() if is_grid else None) as mailbox:

        def job(config: DictConfig) -> None:
            _run_job(config, parent, Path(mailbox))

        try:
            hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()
            ended = True
        except SystemExit as stop:
            # Hydra has explained a bad override or a lost job and left with 1, which here would mean a failed check.
            ended = not stop.code
        finally:
            notes = (GridJob(**read_json_object(path)) for path in Path(mailbox).glob("*.json"))
            jobs = sorted(notes, key=lambda each: each.number)
            table = close_grid(store, parent, jobs, ended) if parent else None
            if table and jobs:
                print(f"\n{table}\n\ngrid {parent}")
    return gravest([0 if ended else BAD_INPUT, *(each.exit_code for each in jobs)])


def _run_job(config: DictConfig, parent: str | None, mailbox: Path) -> None:
    """Leaves a note before the job runs, so that one which is killed still has its row."""
    hydra_config = cast(DictConfig, HydraConfig.get())
    overrides = (word.partition("=") for word in cast(list[str], OmegaConf.to_container(hydra_config.overrides.task)))
    number = OmegaConf.select(hydra_config, "job.num", default=0)
    job = GridJob(number, {key.lstrip("+"): value for key, _, value in overrides}, BAD_INPUT, "unfinished")
    write_json(note := mailbox / f"{number}.json", asdict(job))
    job = replace(job, verdict="error")

    def run() -> int:
        nonlocal job
        settings = validated(CommandSettings, plain(config), "config")
        outcome = run_logged(settings, parent)
        figures = figures_of(settings.check.name, outcome.result.metrics)
        job = replace(job, verdict=outcome.result.verdict or "done", run_id=outcome.run_id, figures=figures)
        return report(outcome, settings.receipt)

    code = exit_code_of(run)
    write_json(note, asdict(replace(job, exit_code=code)))
