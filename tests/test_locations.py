from logitproof.locations import WORKSPACE_MARKER, models_home, workspace


def test_an_experiments_copy_has_its_own_models_and_the_originals_runs(tmp_path, monkeypatch):
    (copy := tmp_path / ".dvc" / "tmp" / "exps" / "tmp1").joinpath(".dvc").mkdir(parents=True)
    for folder in (tmp_path, copy):
        (folder / WORKSPACE_MARKER).touch()
    monkeypatch.delenv("LOGITPROOF_HOME")
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    for folder in (tmp_path, copy):
        monkeypatch.chdir(folder)
        assert (workspace(), models_home()) == (tmp_path, folder)
