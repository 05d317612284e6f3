"""An adapter's folder stands for the merged model in every command."""

import shutil

import numpy as np
import pytest
import transformers

from logitproof import api
from logitproof.errors import InputError
from logitproof.evidence.identity import identify_layout
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.links import links_to
from logitproof.model.model import open_model
from tests.adapters import write_adapter, write_merged
from tests.stand_in_hub import COMMIT, files_in, serving
from tests.tiny import TOKEN_IDS, change_tokenizer, edit_json, places, warned, write_checkpoint


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The base, an adapter that adds tokens, and PEFT's merge of the two."""
    folder = tmp_path_factory.mktemp("trained")
    base = write_checkpoint(folder / "base", hidden_size=256, intermediate_size=256)
    adapter = write_adapter(folder / "adapter", base, vocabulary=328, modules_to_save=["embed_tokens", "lm_head"])
    merged = write_merged(folder / "merged", adapter, base, vocabulary=328)
    for each in (adapter, merged):
        for path in base.glob("tokenizer*"):
            shutil.copy(path, each)
        change_tokenizer(each, *(f"<added{number}>" for number in range(25)))
        (each / "chat_template.jinja").write_text("{% for m in messages %}<added24>{{ m.content }}{% endfor %}")
    return base, adapter, merged


@pytest.mark.slow
def test_convert_writes_the_merged_model_with_the_adapters_tokenizer(tmp_path, trained, ids_file):
    _, adapter, merged = trained
    api.convert(adapter, out := tmp_path / "out.gguf")
    assert read_gguf(out).metadata["tokenizer.ggml.tokens"][324] == "<added24>"
    assert api.open_model(adapter).tokenize([{"role": "user", "content": ""}]) == [324]
    for model, source, options in (
        (out, merged, {"engine": "none"}),
        (out, adapter, {"reference": "transformers"}),
        (adapter, merged, {}),
        (adapter, None, {"engine": "transformers"}),
    ):
        assert api.verify(model, source=source, prompts=ids_file, **options).verdict == "pass", (model, source)


@pytest.mark.slow
def test_the_other_commands_give_what_they_give_for_the_merged_checkpoint(tmp_path, trained, ids_file):
    (text := tmp_path / "text.txt").write_text("".join(f"ferry {number} is in the harbour\n" for number in range(16)))
    (other := tmp_path / "other.txt").write_text("".join(f"the tide before winter {number}\n" for number in range(16)))

    def results(source):
        gguf, trace, vector = (tmp_path / f"{source.name}{end}" for end in (".gguf", ".npz", "-vector.gguf"))
        api.quantize(source, gguf, like="q4_k_m", text=text, chunks=1)
        api.trace(source, trace, backend="transformers", prompts=ids_file, taps="logits")
        api.calibrate(source, vector, positive=text, negative=other, layer=1, strength=1)
        quality = api.quality(tmp_path / "adapter.gguf", source=source, text=text, context=32, chunks=1)
        swept = [each["kl"] for each in api.ablate(source, prompts=ids_file).details["components"]]
        direction = next(iter(read_gguf(vector).tensors.values())).rows()
        return [
            gguf.stat().st_size,
            quality.details["files"][0]["kl"],
            *swept,
            *np.load(trace)["logits"].ravel(),
            *direction.ravel(),
        ]

    np.testing.assert_allclose(results(trained[1]), results(trained[2]), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_family_without_built_in_steps_is_merged_too(tmp_path, ids_file):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.OPTConfig(**sizes, vocab_size=320, ffn_dim=32, word_embed_proj_dim=32)
    transformers.OPTForCausalLM(config).save_pretrained(base := tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base, vocabulary=328)
    merged = write_merged(tmp_path / "merged", adapter, base, vocabulary=328)
    forgotten = write_merged(tmp_path / "forgotten", adapter, base, vocabulary=328, lora_alpha=0)
    assert api.verify(merged, source=adapter, prompts=ids_file).verdict == "pass"
    assert places(api.verify(forgotten, source=adapter, prompts=ids_file))[0][:2] == ("file", "wrong_model")
    swept = [[x["kl"] for x in api.ablate(each, prompts=ids_file).details["components"]] for each in (adapter, merged)]
    np.testing.assert_allclose(*swept, rtol=1e-3)


def test_a_runs_identity_covers_both_folders_wherever_they_lie(trained):
    base, adapter, _ = trained
    model = open_model(adapter)
    wanted = {adapter / "adapter_config.json", adapter / "adapter_model.safetensors", adapter / "chat_template.jinja"}
    assert set(model.files) >= {*wanted, base / "config.json", base / "model.safetensors"}
    assert identify_layout(model).keys() >= {"tokenizer.json", "(base)/tokenizer.json", "(base)/model.safetensors"}
    assert links_to(adapter, "m")["(base)/model.safetensors"] == base / "model.safetensors"
    with pytest.raises(InputError, match="will not be overwritten"):
        api.convert(adapter, base / "model.safetensors")


def test_half_a_tokenizer_is_refused(tmp_path, trained):
    adapter = shutil.copytree(trained[1], tmp_path / "adapter", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match=r"has chat_template\.jinja but no tokenizer"):
        api.convert(adapter, tmp_path / "out.gguf")


@pytest.mark.slow
def test_an_update_of_a_tied_matrix_gets_a_warning(tmp_path, ids_file):
    base = write_checkpoint(tmp_path / "base", tie_word_embeddings=True)
    adapter = write_adapter(tmp_path / "adapter", base, target_modules=["lm_head"])
    written = api.convert(adapter, out := tmp_path / "out.gguf")
    assert "not quite the one that was trained" in written.summary[-1]
    result = api.verify(out, source=adapter, engine="none", prompts=ids_file)
    assert (result.verdict, warned(result)) == ("pass", [("file", "output_head")])


def test_an_adapter_and_its_base_are_fetched_from_the_hub(tmp_path, trained):
    base, adapter = trained[0], shutil.copytree(trained[1], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/base", revision="v2")
    with serving({"owner/base": files_in(base), "owner/adapter": files_in(adapter)}, tmp_path / "cache"):
        logits = [api.open_model(each).trace(TOKEN_IDS)["logits"] for each in (trained[1], "owner/adapter", adapter)]
    np.testing.assert_array_equal(logits[1:], logits[:2])
    assert (tmp_path / "cache/models--owner--base/refs/v2").read_text() == COMMIT


@pytest.mark.parametrize(("name", "reason"), [("owner/base", "it is gated"), ("/absent/base", "no such checkpoint")])
def test_a_base_that_cannot_be_had_says_what_to_do(tmp_path, trained, name, reason):
    adapter = shutil.copytree(trained[1], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=name)
    with (
        serving({"owner/base": {}}, tmp_path / "cache", token="secret"),
        pytest.raises(InputError, match=f"was not found .*{reason}.*Set base_model_name_or_path"),
    ):
        api.open_model(adapter)
