import threading

import pytest
import torch

from logitproof.ablation.sweep.tile_pool import tile_pool

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize(("spare_tiles", "tiles", "shared"), [(1, 10, 6), (1, 9, 6), (1, 4, 0), (1, 1, 0), (0, 10, 0)])
def test_each_tile_is_worked_once_and_side_by_side_only_where_there_is_room(spare_tiles, tiles, shared):
    done = []
    with torch.inference_mode(), tile_pool(spare_tiles) as for_each:
        for_each(lambda tile: done.append((tile, threading.current_thread(), torch.get_num_threads())), range(tiles))
    assert sorted(tile for tile, _, _ in done) == list(range(tiles))
    assert [cores for _, thread, cores in done if thread is not threading.current_thread()] == [1] * shared


def test_an_error_in_a_thread_reaches_the_caller():
    with tile_pool(1) as for_each, pytest.raises(ZeroDivisionError):
        for_each(lambda tile: 1 / (tile - 8), range(9))
