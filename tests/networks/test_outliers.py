import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac.core.outliers import find_outliers
from lightning_sac.networks.normalizers import _without_outliers

VALUES = st.integers(-8, 8) | st.sampled_from([0, 0, 0, 512, -4096, 2**20])


@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=40), st.sampled_from([0, 0.125]))
def test_a_normaliser_leaves_out_the_values_that_a_data_set_would(rows, deviation):
    x = np.array(rows, np.float32)
    found = _without_outliers(torch.tensor(x), torch.full((2,), 100.0), torch.full((2,), deviation))
    expected = [np.where(find_outliers(column, deviation), np.median(column), column) for column in x.T]
    np.testing.assert_array_equal(found.T, expected)
