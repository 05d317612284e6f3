import numpy as np

from logitproof.steering.directions import direction

# Three pairs of one stream. They spread most along the first axis, and their mean also has a part along the second.
GAPS = np.array([[[4.0, 0.0]], [[2.0, 0.0]], [[0.0, 3.0]]])


def test_the_mean_takes_in_every_pair():
    np.testing.assert_allclose(direction(GAPS, "mean"), [[2, 1]])


def test_pca_keeps_the_part_of_the_mean_along_the_first_axis():
    np.testing.assert_allclose(direction(GAPS, "pca"), [[2, 0]], atol=1e-12)
