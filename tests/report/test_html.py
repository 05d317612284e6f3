from html.parser import HTMLParser

import pytest

from logitproof import api
from logitproof.report.html import _plot
from tests.tiny import TOKEN_IDS, assigned, rewrite_gguf, write_jsonl

MARKUP = '"><script>alert(1)</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_maps_the_fault_and_keeps_users_text_as_text(tmp_path, checkpoint, converted):
    keys, tensors = {"tokenizer.ggml.tokens": assigned(3, MARKUP)}, {"blk.1.attn_v.weight": lambda rows: 2 * rows}
    path = rewrite_gguf(converted(), tmp_path / "<img src=y>.gguf", keys, tensors)
    prompts = write_jsonl(tmp_path / "p.jsonl", {"name": MARKUP, "token_ids": TOKEN_IDS})
    api.verify(path, source=checkpoint, prompts=prompts, folder=tmp_path / "result")
    page = Page(tmp_path / "result" / "report.html")
    assert page.text.count(MARKUP) >= 2
    assert "tensor_scaled, first at tensor blk.1.v" in page.text
    tags = {tag for tag, _ in page.elements}
    assert "polyline" in tags
    assert not tags & {"script", "img", "link", "a"}
    cells = [values for tag, values in page.elements if tag == "td" and values]
    assert [cell["title"].partition(":")[0] for cell in cells if cell["class"] in ("over", "far")] == ["blk.1.v"]
    assert len(cells) == 37 + 21
    assert page.text.index("The file's weights") < page.text.index("The engine's intermediate tensors")


@pytest.mark.parametrize("others", [[], [1e-3, 0.5]])
def test_a_kl_of_zero_lies_on_a_line_of_its_own(others):
    plot = _plot({"prompt": dict(enumerate([0.0, *others]))}, has_limit=False)
    (_, zero), *points = plot["lines"]["prompt"]
    assert [label for label, y in plot["y_ticks"] if y >= zero] == ["0"]
    assert all(y < zero for _, y in points)
    assert (len(plot["y_ticks"]) > 1) == bool(others)
