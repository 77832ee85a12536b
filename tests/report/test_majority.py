from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from kstack import KstackError
from kstack.report.majority import majority_vote_error, plot_majority_vote_error


@given(st.integers(1, 8), st.integers(0, 100))
def test_the_error_is_the_sum_over_every_way_to_vote(n, percent):
    error, total = percent / 100, 0
    for wrong in map(sum, product([0, 1], repeat=n)):
        loses = 0.5 if 2 * wrong == n else 2 * wrong > n
        total += loses * error**wrong * (1 - error) ** (n - wrong)
    assert majority_vote_error(n, error) == pytest.approx(total)


def test_the_curve_of_three_voters():
    error, drawn = plot_majority_vote_error(3).lines[0].get_data()
    assert (error[0], error[-1]) == (0, 1)
    assert_allclose(drawn, 3 * error**2 * (1 - error) + error**3)


@pytest.mark.parametrize(
    ("n", "error"), [(0, 0.2), (2.5, 0.2), (0.25, 11), (3, 25), (3, np.nan), (3, "a"), (3, [0, -1])]
)
def test_impossible_votes_are_refused(n, error):
    with pytest.raises(KstackError, match="must be"):
        majority_vote_error(n, error)
