"""The Python state that a formula reads or changes."""

import collections
import configparser
import functools
import itertools
import sys
import types
import weakref

import pytest
import torch
from torch.testing import assert_close

from opbridge._formulas import captures
from support.formulas import UNARY, doubles, formula


def in_a_closure(use):
    count = 0

    def function(x):
        nonlocal count
        count += 1
        return use(x, count)

    return function, lambda: count


def in_a_class(use):
    class Counts:
        count = 0

    def function(x):
        Counts.count += 1
        return use(x, Counts.count)

    return function, lambda: Counts.count


def in_a_new_key(use):
    counts = collections.Counter()

    def function(x):
        counts["calls"] += 1
        return use(x, counts["calls"])

    return function, lambda: counts["calls"]


def in_a_list(use):
    counts = [0]

    def function(x):
        counts[0] = counts[0] + 1
        return use(x, counts[0])

    return function, lambda: counts[0]


COUNTERS = [in_a_closure, in_a_class, in_a_new_key, in_a_list]


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_formula_may_count_its_traces(counter):
    function, count = counter(lambda x, _: x.sin())
    op, x = formula(UNARY, function), doubles(3).detach()
    assert_close([op(x), op(x)], [x.sin()] * 2)
    assert count() == 1


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("use", [lambda x, n: x * n, lambda x, n: x + 1 if n < 100 else x - 1])
def test_it_may_not_read_the_count(counter, use):
    function, count = counter(use)
    op = formula(UNARY, function)
    for run in op, op, lambda x: torch.fx.experimental.proxy_tensor.make_fx(lambda x: op(x))(x):
        with pytest.raises(RuntimeError, match=r"both changes and reads .*[cC]ount"):
            run(torch.ones(3))
    assert type(count()) is int


def test_it_may_not_read_its_log_or_an_iterator():
    log, numbers = [], itertools.count()

    def logging(x):
        log.append(1)
        return x * len(log)

    with pytest.raises(RuntimeError, match="both changes and reads 'log'"):
        formula(UNARY, logging)(torch.ones(3))
    with pytest.raises(RuntimeError, match="draws from 'numbers'"):
        formula(UNARY, lambda x: x * next(numbers))(torch.ones(3))


def test_it_may_fill_a_cache():
    cache, x = {}, doubles(3)
    y = formula(UNARY, lambda x: x * cache.setdefault("scale", 3.0))(x)
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [x * 3, torch.full_like(x, 3)])


def test_a_trace_leaves_no_tensor_in_a_cache():
    ramp, table, kept = functools.cache(torch.arange), {}, None

    def function(x):
        nonlocal kept
        kept = torch.ones(3) if kept is None else kept
        return x * ramp(3) * table.setdefault("ones", torch.ones(3)) * kept

    x = doubles(3)
    y = formula(UNARY, function)(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.arange(3.0).double())
    assert_close(y, function(x))


def test_an_installed_packages_settings_are_watched(monkeypatch):
    package = types.ModuleType("installed")
    exec("SHIFT = SCALE = 1\ndef scaled(x): return x * SCALE", vars(package))
    monkeypatch.setitem(sys.modules, "installed", package)
    is_library = captures.is_library
    monkeypatch.setattr(captures, "is_library", lambda x: x == "installed" or is_library(x))
    op = formula(UNARY, lambda x: package.scaled(x) + package.SHIFT)
    for package.SCALE, package.SHIFT in (1, 1), (2, 1), (2, 5):
        assert op(torch.ones(2)).tolist() == [package.SCALE + package.SHIFT] * 2


def test_state_is_followed_by_any_way(monkeypatch):
    class Holder:
        def __call__(self):
            return self.k

    class Other:
        def __call__(self):
            return 7

    def helper(k=1):
        return k

    holder, table, parser = Holder(), {"k": 1}, configparser.ConfigParser()
    holder.k = helper.k = 1
    parser["a"] = table
    ways = types.MappingProxyType(table), table.get, table.values(), weakref.ref(holder)
    by_type = functools.singledispatch(lambda _: 1)

    def factor():
        viewed = ways[0]["k"] + ways[1]("k") + sum(ways[2]) + ways[3]()()
        return viewed + helper() + helper.k + parser.getint("a", "k") + by_type(0) + abs(1)

    op = formula(UNARY, lambda x: x * factor())
    seen = set()
    for change in (
        lambda: None,
        lambda: table.update(k=2),
        lambda: setattr(holder, "k", 2),
        lambda: setattr(holder, "__class__", Other),
        lambda: setattr(helper, "k", 2),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: setattr(helper, "__code__", (lambda k: k * 2).__code__),
        lambda: parser.set("a", "k", "2"),
        lambda: by_type.register(int, lambda _: 2),
        lambda: monkeypatch.setitem(globals(), "abs", lambda _: 2),
    ):
        change()
        assert op(torch.ones(2)).tolist() == [factor()] * 2
        seen.add(factor())
    assert len(seen) == 10
