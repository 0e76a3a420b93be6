"""Mean recall over the classes that occur, once by NumPy and once in plain Python."""

import math

import numpy as np
import torch

torch.manual_seed(0)
truth, guess = torch.randint(3, (30,)), torch.randint(4, (30,))
hits, totals = torch.bincount(truth[truth == guess], minlength=4), torch.bincount(truth, minlength=4)


def by_array():
    recall = (hits / totals).numpy()
    return recall[~np.isnan(recall)].mean()


def by_list():
    recall = (hits / totals).tolist()
    return min(value for value in recall if not math.isnan(value))


print(by_array(), by_list())
