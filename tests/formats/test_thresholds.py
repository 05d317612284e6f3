import re

from logitproof import api
from logitproof.evidence.manifest import read_manifest
from logitproof.formats.thresholds import threshold, tolerance_file
from logitproof.locations import PACKAGE


def test_each_threshold_is_a_number_that_the_code_reads_and_no_other_is_read():
    """Some are read only for a rare fault, where a misspelled name would go unnoticed."""
    sections = tolerance_file("thresholds")
    stated = {f"{section}.{key}" for section, values in sections.items() for key in values}
    calls = (call for path in PACKAGE.rglob("*.py") for call in re.findall(r"\bthreshold\(.*", path.read_text()))
    read = {name for call in calls for name in re.findall(rf'"((?:{"|".join(sections)})\.\w+)"', call)}
    by_type = {"weights.F8_E4M3", "weights.F8_E5M2", "pairing.exact_in_float16", "pairing.exact_in_bfloat16"}
    assert read == stated - by_type
    assert {type(threshold(name)) for name in stated} == {int, float}


def test_a_verdicts_manifest_holds_the_tolerances(tmp_path, converted, ids_file):
    api.verify(converted(), engine="numpy", prompts=ids_file, folder=tmp_path / "run")
    stored = read_manifest(tmp_path / "run").tolerances
    assert (stored["thresholds"]["steps"]["int8_tie"], stored["span"]["row_limit"]) == (1e-4, 10)
