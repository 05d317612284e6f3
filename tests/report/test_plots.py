import pytest
from matplotlib.figure import Figure

from logitproof.report.plots import _heat_map, _plain_decades, _quality


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0.015, 0.6, [0.02, 0.05, 0.1, 0.2, 0.5]), (0.0005, 2, [0.001, 0.01, 0.1, 1])],
)
def test_a_short_logarithmic_axis_is_numbered_between_its_decades(low, high, expected):
    axis = Figure().add_subplot(yscale="log", ylim=(low, high)).yaxis
    _plain_decades(axis)
    numbers = [float(label.get_text()) for label in axis.get_ticklabels(which="both") if label.get_text()]
    assert sorted(number for number in numbers if low <= number <= high) == expected


def test_a_kl_of_zero_is_drawn_at_the_tick_that_says_so():
    (axes,) = _quality([{"name": "f32.gguf", "bytes": 1, "kl": 0.0, "kl_interval": None}]).axes
    labels = {label.get_position()[1]: label.get_text() for label in axes.yaxis.get_ticklabels()}
    (height,) = axes.lines[-1].get_ydata()
    assert [text for at, text in labels.items() if text and at < 2 * height] == ["0 to 1e-07"]


@pytest.mark.parametrize(
    ("measure", "effects", "shades"), [("kl", [0, 0], [0, 0]), ("logit_diff_change", [-4, 0, 2], [0, 0.5, 0.75])]
)
def test_no_effect_is_at_the_low_end_of_a_heat_map_or_in_the_middle_of_a_signed_one(measure, effects, shades):
    rows = [{"layer": 0, "index": index, "exact": True, measure: each} for index, each in enumerate(effects)]
    (image,) = _heat_map(rows, "head").axes[0].images
    assert image.norm(image.get_array()).ravel().tolist() == pytest.approx(shades)
