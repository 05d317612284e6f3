import threading

import pytest
import torch

from logitproof.ablation.sweep.tile_pool import tile_pool
from logitproof.engines.streamed.matrices import Matrix, uses_onednn

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize(("spare_tiles", "tiles", "shared"), [(1, 10, 10), (1, 9, 8), (1, 2, 2), (1, 1, 0), (0, 10, 0)])
def test_each_tile_is_worked_once_and_side_by_side_only_where_there_is_room(spare_tiles, tiles, shared):
    done = []
    with torch.inference_mode(), tile_pool(spare_tiles) as for_each:
        for_each(lambda tile: done.append((tile, threading.current_thread(), torch.get_num_threads())), range(tiles))
    assert sorted(tile for tile, _, _ in done) == list(range(tiles))
    assert [cores for _, thread, cores in done if thread is not threading.current_thread()] == [1] * shared


def test_every_tile_gets_the_packed_matrix_whichever_comes_first(either_product):
    matrix, x, products = Matrix(torch.randn(96, 2000)), torch.randn(64, 2000), []
    with torch.inference_mode(), tile_pool(1) as for_each:
        for_each(lambda _: products.append((matrix(x), matrix._values.is_mkldnn)), range(5))
    assert [is_packed for _, is_packed in products] == [uses_onednn(x)] * 5
    # The fifth tile always has both threads, and a BLAS may then add in another order.
    assert all(torch.equal(product, products[0][0]) for product, _ in products[:4])


def test_an_error_in_a_thread_reaches_the_caller():
    with tile_pool(1) as for_each, pytest.raises(ZeroDivisionError):
        for_each(lambda tile: 1 / (tile - 8), range(9))
