import pytest

from logitproof.errors import InputError
from logitproof.model.hub_names import chosen_gguf, hub_name_of

SHARDS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = ["README.md", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.f16.gguf", "m-bf16.gguf", "mmproj-f16.gguf", *SHARDS]


@pytest.mark.parametrize(
    ("typed", "revision", "chosen"),
    [
        ("owner/repo:Q4_K_M", None, ["m-Q4_K_M.gguf"]),
        ("owner/repo:ud-q4_k_m", None, ["m-UD-Q4_K_M.gguf"]),
        ("hf.co/owner/repo:F16", None, ["m.f16.gguf"]),
        ("owner/repo@v2:q8_0", "v2", SHARDS),
        ("owner/repo/m-bf16.gguf", None, ["m-bf16.gguf"]),
        (f"hf://owner/repo/{SHARDS[1]}", None, SHARDS),
        ("https://huggingface.co/owner/repo/blob/main/m-Q4_K_M.gguf", "main", ["m-Q4_K_M.gguf"]),
        (f"https://huggingface.co/owner/repo/resolve/refs%2Fpr%2F3/{SHARDS[0]}?download=true", "refs/pr/3", SHARDS),
        ("huggingface.co/owner/repo/tree/main/Q8_0", "main", SHARDS),
        ("https://huggingface.co/owner/repo?show_file_info=m.f16.gguf", None, ["m.f16.gguf"]),
    ],
)
def test_each_way_to_name_a_gguf(typed, revision, chosen):
    name = hub_name_of(typed)
    assert (name.repository, name.revision, chosen_gguf(name, FILES)) == ("owner/repo", revision, chosen)


@pytest.mark.parametrize(
    ("typed", "message"), [("owner/repo", "has 5 GGUF models"), ("owner/repo:Q2_K", "no GGUF model Q2_K")]
)
def test_a_name_that_fits_none_or_several_lists_the_choices(typed, message):
    with pytest.raises(InputError, match=f"{message}.*m-Q4_K_M.gguf"):
        chosen_gguf(hub_name_of(typed), FILES)


@pytest.mark.parametrize(
    "typed", ["models/m.gguf", "here/sub/m.gguf", "a/b/c", "/owner/repo", "./a/b.gguf", "https://example.org/a/b"]
)
def test_what_looks_like_a_path_is_no_name(tmp_path, monkeypatch, typed):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    assert hub_name_of(typed) is None
