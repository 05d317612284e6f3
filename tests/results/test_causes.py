"""Plants each fault of a file, does what its remedy says, and verifies again."""

import re
from random import Random

import numpy as np
import pytest

from logitproof import api
from logitproof.contract.planting import in_conversions, in_files, in_tokenizers
from logitproof.contract.planting.draft import Draft
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES
from logitproof.formats.files import read_json_object
from logitproof.formats.gguf_writer import typed, write_gguf
from logitproof.model.model import open_model
from tests.tiny import keys_of, quantized, rewrite_gguf

PLANTERS = {**in_files.plants, **in_conversions.plants, **in_tokenizers.plants}


def planted(tmp_path, source, planter):
    api.convert(source, tmp_path / "sound.gguf")
    draft = Draft.of(open_model(tmp_path / "sound.gguf"), source, tmp_path, Random(0))
    if planter(draft) is None:
        return None
    for name in draft.spoiled:
        draft.tensors[name].flat[0] = np.nan
    write_gguf(
        path := tmp_path / "planted.gguf", {key: typed(each) for key, each in draft.keys.items()}, draft.pending()
    )
    return draft, quantized(path, tmp_path / "rounded.gguf", "q4_0") if draft.needs_quantizing else path


def follow(remedy, path, source, out):
    if re.match("Set |Remove ", remedy):
        rewrite_gguf(path, out, keys_of(remedy))
    elif copied := re.fullmatch(r"Copy the source's template into (\S+)\.", remedy):
        rewrite_gguf(path, out, {copied[1]: read_json_object(source / "tokenizer_config.json")["chat_template"]})
    elif array := re.match(r"Give (\S+) one value for each block", remedy):
        rewrite_gguf(path, out, {array[1]: lambda values: values[:-1]})
    else:
        assert re.search("[Cc]onvert again|`logitproof convert`", remedy)
        api.convert(source, out)
    return out


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "planter"), PLANTERS.values(), ids=PLANTERS)
def test_following_the_remedy_gives_a_pass(tmp_path, family_checkpoint, ids_file, cause, planter):
    sources = map(
        family_checkpoint, ("llama", "gemma3_text", "qwen3_moe", "qwen3_5_text", "deepseek_v3", "gpt_oss", *MODEL_TYPES)
    )
    draft, path = next(filter(None, (planted(tmp_path, source, planter) for source in sources)))

    def verify(file):
        return api.verify(file, source=draft.source, engine="none", prompts=ids_file)

    result = verify(path)
    (found,) = result.warnings if draft.is_warning else result.findings
    assert (found.blame, found.cause) == (draft.blame, cause)
    if found.remedy.startswith("Check whether the model comes with code of its own"):
        assert result.verdict == "pass"
    elif found.blame == "file":
        again = verify(follow(found.remedy, path, draft.source, tmp_path / "mended.gguf"))
        assert (again.verdict, again.warnings) == ("pass", [])
    else:
        assert found.remedy.startswith("No GGUF can change this.")
        if cause == "activation":
            with pytest.raises(InputError, match="GGUF cannot describe this model"):
                api.convert(draft.source, tmp_path / "again.gguf")
        else:
            api.convert(draft.source, tmp_path / "again.gguf")
            again = api.verify(tmp_path / "again.gguf", source=draft.source, prompts=ids_file)
            assert ("engine", cause) in [(each.blame, each.cause) for each in again.findings + again.warnings]
