"""The check that judges an engine on a kit."""

from pathlib import Path

from logitproof.check import JUNIT_FILE, Inputs, SuiteCheck
from logitproof.conformance.command import command_words
from logitproof.conformance.kit import INDEX_FILE, KitModel, chosen_names, files_of, read_index, require_unchanged
from logitproof.conformance.settings import ConformSettings
from logitproof.engines.registry import BackendSettings
from logitproof.locations import user_path
from logitproof.results.result import CheckResult


class ConformCheck(ConformSettings, SuiteCheck):
    @property
    def _folder(self) -> Path:
        return user_path(self.kit).absolute()

    def _chosen(self) -> list[KitModel]:
        models = {each.name: each for each in read_index(self._folder).models}
        return [models[name] for name in chosen_names(models, self.models, self.skip)]

    def is_replayable(self) -> bool:
        # Nothing here can tell whether the code behind a command has changed.
        return self.command is None

    def inputs(self) -> Inputs:
        """The index has the hashes of all other files."""
        return {"files": (self._folder / INDEX_FILE,)}

    def model_files(self) -> list[Path]:
        return [path for each in read_index(self._folder).models for path in files_of(self._folder, each.name)]

    def require_inputs(self) -> None:
        if self.command is not None:
            command_words(self.command)
        require_unchanged(self._folder, self._chosen())

    def copies(self) -> dict[str, Path]:
        return super().copies() | ({JUNIT_FILE: user_path(self.junit)} if self.junit else {})

    def run(self, backend: BackendSettings) -> CheckResult:
        from logitproof.conformance.conform import conform

        result = conform(self._folder, self._chosen(), backend, self)
        require_unchanged(self._folder, self._chosen())
        return result
