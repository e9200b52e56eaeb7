"""The functions that stand in for the C library's and numpy's."""

import math

import numpy as np
import pytest

from tokend.kernels import elementary

RNG = np.random.default_rng(0)
NEAR_ZERO = np.geomspace(1e-17, 0.9, 2000)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("exp", np.r_[RNG.uniform(-745, 709.7, 20000), NEAR_ZERO, -NEAR_ZERO]),
        ("log", np.r_[np.geomspace(5e-324, 1e308, 20000), RNG.uniform(0.5, 2, 20000), 1 + NEAR_ZERO, 1 - NEAR_ZERO]),
    ],
)
def test_exp_and_log_are_within_two_units_in_the_last_place(name, inputs):
    exact = np.array([getattr(math, name)(x) for x in inputs])
    assert (np.abs(getattr(elementary, name)(inputs) - exact) <= 2 * np.spacing(np.abs(exact))).all()


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sin_and_cos_are_as_exact_as_their_angle(name):
    angles = np.r_[RNG.uniform(-8, 8, 20000), np.geomspace(1e-9, 2**31, 20000), np.arange(-9, 9) * math.pi / 4]
    errors = np.abs(getattr(elementary, name)(angles) - getattr(np, name)(angles))
    assert (errors <= 3e-16 * np.maximum(1, np.abs(angles))).all()


def test_the_ends_of_their_ranges():
    edges = np.array([0, np.inf, -np.inf, np.nan, 1e300, -1e300])
    np.testing.assert_array_equal(elementary.exp(edges), [1, np.inf, 0, np.nan, np.inf, 0])
    edges = np.array([1, 0, np.inf, -np.inf, np.nan, -1])
    np.testing.assert_array_equal(elementary.log(edges), [0, -np.inf, np.inf, np.nan, np.nan, np.nan])
    assert (elementary.sin(0), elementary.cos(0)) == (0, 1)


def test_a_number_gives_a_number_and_an_array_a_new_array():
    assert type(elementary.log(2)) is float
    x = np.arange(6.0).reshape(2, 3).T
    np.testing.assert_allclose(elementary.exp(x), np.exp(np.arange(6).reshape(2, 3).T), rtol=1e-15)
    np.testing.assert_allclose(elementary.power(1e6, -x / 6), 1e6 ** (-x / 6), rtol=1e-14)


def test_rows_are_added_first_to_last():
    rows = np.float32([[1e30, 1], [1, 1e30], [-1e30, -1e30], [1, 2]])
    np.testing.assert_array_equal(elementary.total(rows), [1, 2])
