import math

import torch

from fstep import Max, Mean, Min, Output, Sum


def test_a_mean_reads_as_a_number():
    mean = Mean(total=torch.tensor(3.0), count=torch.tensor(2))
    assert (float(mean), mean.item(), f"{mean:.2f}") == (1.5, 1.5, "1.50")


def test_means_merge_by_their_counts():
    assert float(Mean(9.0, 3).merge(Mean(1.0, 1))) == 2.5


def test_a_count_of_zero_adds_nothing():
    for zero in (0, torch.tensor(0)):
        empty = Mean(torch.tensor(math.nan), zero)
        assert float(empty) == 0
        assert float(empty.merge(Mean(torch.tensor(4.0), 2))) == 2


def test_sums_and_extremes_merge():
    assert [float(kind(2.0).merge(kind(5.0))) for kind in (Sum, Min, Max)] == [7, 2, 5]


def test_outputs_join_by_example():
    a = Output({"p": torch.zeros(2, 3), "names": ["a", "b"], "ragged": torch.zeros(2, 1)})
    b = Output({"p": torch.ones(1, 3), "names": ["c"], "ragged": torch.zeros(1, 4)})
    whole = Output.join([a, b]).tree
    assert whole["p"][:, 0].tolist() == [0, 0, 1]
    assert whole["names"] == ["a", "b", "c"]
    assert [len(row) for row in whole["ragged"]] == [1, 1, 4]
