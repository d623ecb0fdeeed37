"""Random programs and PyTorch's own samples give eager's results through both entries."""

import collections
import itertools
import random

import pytest

from support.compiler import THOROUGH
from support.differential import compare_with_eager
from support.pytorch_samples import SETTINGS, SUBJECTS, cases
from support.random_programs import random_program

PARTS = 100 if THOROUGH else 2
#: Few programs write to a reshaped copy of a strided input, as number 438 does.
SEEDS = range(5000) if THOROUGH else [*range(26), 438]


@pytest.mark.parametrize("part", range(PARTS))
def test_random_programs(part, subtests):
    outcomes = collections.Counter()
    for seed in SEEDS[part::PARTS]:
        with subtests.test(seed=seed):
            outcomes.update(compare_with_eager(*random_program(seed)))
    assert outcomes["right"] > 2 * (outcomes["refused"] + outcomes["pytorch"])


@pytest.mark.parametrize("part", range(PARTS))
def test_pytorchs_ops_and_modules(part, subtests):
    everything = list(itertools.product(sorted(SUBJECTS), SETTINGS))
    random.Random(0).shuffle(everything)
    outcomes = collections.Counter()
    for name, setting in everything[part : None if THOROUGH else 48 : PARTS]:
        with subtests.test(name=name, setting=setting):
            for case in cases(name, *setting):
                outcomes.update(compare_with_eager(case, setting[0]))
    assert outcomes["right"] > 2 * (outcomes["refused"] + outcomes["pytorch"])
