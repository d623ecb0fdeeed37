"""Each build of a module runs from a copy of its own, which costs no descriptor."""

import os
import shutil

import pytest
import torch
from torch import nn

import opbridge
from support import fresh_namespace
from support.small_modules import built, by_hand, kernel, loaded, value_of, written

STATICS = """
    inline float variable = K;
    inline thread_local float per_thread = K;
    inline float& in_function() { static float once = variable; return once; }
    template <class T> struct Table { static inline T entry = K; };
"""


@pytest.mark.parametrize("flags", [None, [], ["-O2", "-Wl,-Bsymbolic"]], ids=str)
def test_a_rebuilt_module_has_its_own_statics(tmp_path, flags):
    space = fresh_namespace()
    total = "variable + per_thread + in_function() + Table<float>::entry"
    libraries = []
    for version in (1, 10):
        statics = f"#define K {version}\nnamespace {space} {{{STATICS}}}\nusing namespace {space};"
        source = written(tmp_path / "k.cpp", kernel(total, statics))
        by_us = flags is None
        libraries.append(
            built(source) if by_us else loaded(by_hand(source, tmp_path / "k.so", *flags))
        )
    assert [*map(value_of, libraries)] == [4, 40]


def test_a_static_that_a_linked_library_defines_stays_shared(tmp_path):
    name = fresh_namespace()
    shared = f"inline int {name} = 0; int count();"
    helper = written(tmp_path / "helper.cpp", f"{shared} int count() {{ return {name}; }}")
    by_hand(helper, tmp_path / f"lib{name}.so")
    flags = [f"-L{tmp_path}", f"-l{name}", f"-Wl,-rpath,{tmp_path}"]
    for version in (1, 2):
        source = written(tmp_path / "k.cpp", kernel(f"({name} = {version}, count())", shared))
        assert value_of(built(source, link_flags=flags)) == version


@pytest.mark.parametrize(
    ("folder", "linker"),
    [("plain", "bfd"), ("a:b $LIB", "bfd"), ("plain", "gold"), ("plain", "lld")],
)
def test_origin_holds_for_a_module_that_is_overwritten_in_place(tmp_path, folder, linker):
    if not shutil.which(f"ld.{linker}"):
        pytest.skip(f"needs ld.{linker}")
    home, name = tmp_path / folder, fresh_namespace()
    for part, number in (("linked", 100), ("opened", 20)):
        helper = written(home / "lib/part.c", f"int {part}(void) {{ return {number}; }}")
        by_hand(helper, home / f"lib/lib{name}{part}.so")
    (home / "bin").mkdir()
    before = f"""
        #include <dlfcn.h>
        extern "C" int linked();
        inline int {name} = K;
        static int opened() {{
          try {{ throw dlopen("lib{name}opened.so", RTLD_NOW); }}
          catch (void* library) {{ return library ? ((int (*)())dlsym(library, "opened"))() : 0; }}
        }}
    """
    source = written(tmp_path / "k.cpp", kernel(f"linked() + opened() + {name}", before))
    flags = (
        f"-fuse-ld={linker}",
        f"-L{home}/lib",
        f"-l{name}linked",
        "-Wl,-rpath,/no:$ORIGIN/../lib",
    )
    libraries = []
    for version in (1, 2):
        module = by_hand(source, tmp_path / "k.so", f"-DK={version}", *flags)
        libraries.append(loaded(shutil.copyfile(module, home / "bin/k.so")))
    assert [*map(value_of, libraries)] == [121, 122]


@pytest.mark.parametrize("version", ["", ".2"])
def test_a_module_never_runs_another_library_of_the_same_name(tmp_path, version):
    name, source = fresh_namespace(), written(tmp_path / "k.c", kernel("g()", "int g(void);"))

    def module(folder, value):
        linked = written(tmp_path / folder / "g.c", f"int g(void) {{ return {value}; }}")
        by_hand(linked, linked.with_name(f"lib{name}.so{version}"))
        flags = f"-L{linked.parent}", f"-l:lib{name}.so{version}", "-Wl,-rpath,/no:$ORIGIN"
        return by_hand(source, linked.with_name("k.so"), *flags)

    assert [value_of(loaded(module(folder, 1))) for folder in ("first", "copy")] == [1, 1]
    assert value_of(loaded(module("named $ORIGIN", 1))) == 1
    for folder in "other", "first":
        with pytest.raises(RuntimeError, match=f"loaded another library named lib{name}.so"):
            loaded(module(folder, 2))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(("flags", "most"), [([], 0), (["-g"], 16)])
def test_live_modules_hold_no_descriptors(tmp_path, flags, most):
    source = written(tmp_path / "k.c", kernel("mark[5]", 'volatile char mark[] = "mark:?";'))
    code = by_hand(source, tmp_path / "k.so", *flags).read_bytes()
    before, libraries = descriptors(), []
    for number in range(40):
        (tmp_path / "k.so").write_bytes(code.replace(b"mark:?", b"mark:%c" % number))
        libraries.append(loaded(tmp_path / "k.so"))
    assert descriptors() - before <= most
    assert [*map(value_of, libraries)] == [*range(40)]


@torch.no_grad()
def test_live_graphs_hold_no_descriptors(tmp_path):
    model, x = nn.Sequential(nn.Linear(600, 600), nn.Softmax(1)), torch.randn(2, 600)
    opbridge.compile(model, x, freeze=True).save(tmp_path / "large.opb")
    before = descriptors()
    graphs = [opbridge.load_graph(tmp_path / "large.opb") for _ in range(5)]
    assert descriptors() <= before
    graphs[0].save(tmp_path / "again.opb")
    torch.testing.assert_close(opbridge.load_graph(tmp_path / "again.opb")(x), model(x))
