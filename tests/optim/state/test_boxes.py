import itertools

import pytest
import torch

from fp8_distopt.optim.state.boxes import boxes_in_range, is_nested

FLAT = torch.arange(24)
VIEWS = {
    "scalar": FLAT[5],
    "rows": FLAT.view(4, 6)[2:],
    "columns": FLAT.view(4, 6)[:, 3:],
    "permuted": FLAT.view(2, 3, 1, 4).permute(3, 2, 0, 1)[1:],
    "empty": FLAT.view(4, 6)[:0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_boxes_hold_each_element_of_the_range_once(name):
    view = VIEWS[name]
    first = view.storage_offset()
    assert is_nested(view.shape, view.stride())
    for start, stop in itertools.combinations_with_replacement(range(len(FLAT) + 1), 2):
        found = []
        for offsets, sizes in boxes_in_range(view.shape, view.stride(), start - first, stop - first):
            box = view[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]
            assert box.shape == sizes
            found += box.flatten().tolist()
        assert sorted(found) == sorted(n for n in view.flatten().tolist() if start <= n < stop)


def test_views_that_repeat_or_interleave_elements_are_not_nested():
    assert not is_nested((2, 3), (0, 1))
    assert not is_nested((2, 3), (3, 2))
