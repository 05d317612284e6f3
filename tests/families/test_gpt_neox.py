import shutil

from logitproof import api
from tests.tiny import edit_json, places, rewrite_gguf, warned


def test_llama_cpps_other_form_of_gelu_is_a_warning(tmp_path, family_checkpoint, ids_file):
    source = shutil.copytree(family_checkpoint("gpt_neox"), tmp_path / "m")
    edit_json(source / "config.json", hidden_act="gelu")
    api.convert(source, tmp_path / "m.gguf")
    result = api.verify(tmp_path / "m.gguf", source=source, prompts=ids_file)
    assert (result.verdict, warned(result)) == ("pass", [("engine", "activation")])


def test_another_wiring_of_the_block_is_the_files_fault(tmp_path, pairs, ids_file):
    keys = {"gptneox.use_parallel_residual": lambda parallel: not parallel}
    path = rewrite_gguf(pairs / "gptneox.gguf", tmp_path / "m.gguf", keys)
    result = api.verify(path, source=pairs / "gptneox", prompts=ids_file)
    assert [each[:2] for each in places(result)] == [("file", "metadata")]
    assert "use_parallel_residual" in result.findings[0].remedy
