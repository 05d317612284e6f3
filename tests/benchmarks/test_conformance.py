from benchmarks.conformance import with_table


def test_the_table_is_replaced_and_the_rest_of_the_page_stays():
    models = [{"name": name, "findings": [{"cause": "router"}] * 2, "files": [{"type": "f32"}]} for name in ("a", "b")]
    counts = {"pass": 4, "fail": 2, "inconclusive": 0, "unsupported": 1}
    page = "| Other |\n\n| Engine | Types |\n|---|---|\n| old | f32 |\n\nAfter.\n"
    lines = with_table(page, [{"engine": "x|y 1.0", "metrics": counts, "models": models}]).splitlines()
    assert lines[0] == "| Other |"
    assert lines[4:] == [r"| x\|y 1.0 | f32 | 4 | 2 | 0 | 1 | router on a, b |", "", "After."]
