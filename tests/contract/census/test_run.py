import gguf
import pytest

from logitproof.contract.census.differences import DIFFERENCES
from logitproof.contract.census.entries import TYPES, CensusEntry, FileVerdict, file_of
from logitproof.contract.census.generation import write_pairs
from logitproof.contract.census.page import page
from logitproof.contract.census.run import census, judged, scored, shared_architectures
from logitproof.errors import InputError
from logitproof.locations import CHECKOUT
from logitproof.results.findings import finding

PASS, OPEN = FileVerdict(verdict="pass"), FileVerdict(verdict="inconclusive", reason="a | b")
FAIL = FileVerdict(verdict="fail", findings=[finding("engine", "sliding_window", "It has none.", "blk.0.attn_out")])


def entry(name, *outcomes):
    return CensusEntry(architecture=name, recipe="", outcomes=dict(zip(TYPES, outcomes, strict=True)))


@pytest.fixture(autouse=True)
def known_difference(monkeypatch):
    monkeypatch.setitem(DIFFERENCES, "Known", "llama.cpp has no window.")


@pytest.mark.parametrize(
    ("entries", "problems"),
    [
        ([entry("Known", FAIL, FAIL, FAIL), entry("New", PASS, OPEN, PASS)], []),
        ([entry("Known", FAIL, FAIL, PASS)], ["missed"]),
        ([entry("Known", FAIL, FAIL, FileVerdict(verdict="pass", warnings=FAIL.findings))], []),
        ([entry("New", PASS, FAIL, PASS)], ["unexplained"]),
        ([entry("New", PASS, PASS, FileVerdict(verdict="crashed"))], ["crashed"]),
        (
            [entry("New", PASS, PASS, OPEN), entry("Other", *[FileVerdict(verdict="refused")] * 3)],
            ["too often inconclusive"],
        ),
    ],
)
def test_only_the_known_differences_may_be_found(entries, problems):
    result = scored([*[entry("Sound", PASS, PASS, PASS)] * 9, *entries])
    assert [line.partition(":")[0] for line in result.summary] == problems
    assert result.verdict == ("fail" if problems else "pass")


def test_a_census_without_a_pair_does_not_pass():
    assert scored([CensusEntry(architecture="Absent", recipe="", not_made="It is too large.")]).verdict == "fail"


def test_the_page_gives_a_difference_its_place_and_cause_and_keeps_messages_in_their_cell():
    known, left_open = page([entry("Known", FAIL, FAIL, FAIL), entry("New", PASS, OPEN, PASS)]).splitlines()[-2:]
    assert known.endswith("| `blk.0.attn_out` | engine: `sliding_window` | llama.cpp has no window. |")
    assert left_open.endswith(r"| pass | inconclusive | pass |  |  | a \| b |")


@pytest.mark.slow
def test_the_manual_has_every_shared_architecture_and_each_explanation(tmp_path):
    manual, shared = (CHECKOUT / "docs" / "census.md").read_text(), shared_architectures()
    assert [name for name in shared if f"| `{name}` |" not in manual] == []
    assert [name for name, reason in DIFFERENCES.items() if name != "Known" and reason not in manual] == []
    with pytest.raises(InputError, match=r"do not share 'OlmoeForCausalML'.*OlmoeForCausalLM"):
        census(["OlmoeForCausalML"], tmp_path, tmp_path / "census.md")


@pytest.mark.slow
def test_a_failure_stops_no_other_architecture_and_finished_work_is_kept(tmp_path):
    names = ["PocketTTSModel", "BitNetForCausalLM", "OlmoeForCausalLM"]
    write_pairs(tmp_path, names)
    unbuilt, unconverted, sound = (judged(tmp_path, "code", name) for name in names)
    assert unbuilt.not_made.startswith("transformers cannot build")
    assert "Can not map tensor" in unconverted.not_made
    assert (sound.gguf_architecture, sound.outcomes) == ("olmoe", dict.fromkeys(TYPES, PASS))
    tensors = gguf.GGUFReader(file_of(tmp_path / names[-1], "F32")).tensors
    assert [tensor.name for tensor in tensors if tensor.data.std() < 0.05] == []

    file_of(tmp_path / names[-1], "Q4_0").write_bytes(b"damaged")
    write_pairs(tmp_path, names[-1:])
    assert judged(tmp_path, "code", names[-1]) == sound
    assert judged(tmp_path, "other code", names[-1]).outcomes["Q4_0"] != PASS
