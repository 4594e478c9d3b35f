from itertools import pairwise

import numpy as np
import pytest

from layerwise_trainer.data.order import Order, Selection
from layerwise_trainer.workload import Rows


@pytest.mark.parametrize("count", [1, 2, 3, 10, 257, 40_001])
def test_an_epoch_has_each_example_once_whatever_the_shares(count):
    whole = Order(Selection(count), 5).indices(Rows(3, 0, count))
    assert sorted(whole) == list(range(count))
    cuts = sorted({0, count // 7, count // 2, count})
    shares = [Order(Selection(count), 5).indices(Rows(3, *pair)) for pair in pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(shares), whole)


def test_epochs_and_seeds_have_their_own_orders():
    orders = {tuple(Order(Selection(99), seed).indices(Rows(epoch, 0, 99))) for seed in (0, 1) for epoch in (0, 1)}
    assert len(orders) == 4


def test_one_batch_mixes_a_trillion_examples_sorted_by_class():
    classes = Order(Selection(10**12), 0).indices(Rows(0, 0, 1000)) // 10**11
    assert np.bincount(classes).min() > 60


@pytest.mark.parametrize(("total", "held_out"), [(2, 1), (10, 9), (97, 10), (1000, 333), (5000, 500)])
def test_a_validation_split_divides_the_examples_and_keeps_their_order(total, held_out):
    sides = [Selection(total, held_out, validation) for validation in (False, True)]
    train, validation = (side.indices(np.arange(side.count)).tolist() for side in sides)
    assert sorted(train + validation) == list(range(total))
    assert (train, validation) == tuple(np.flatnonzero(side.contains(np.arange(total))).tolist() for side in sides)


def test_a_validation_split_has_every_class_of_sorted_and_of_cycling_data():
    held_out = Selection(5000, 500, validation=True).indices(np.arange(500))
    assert np.bincount(held_out // 500).tolist() == [50] * 10
    assert np.bincount(held_out % 10).min() > 30
