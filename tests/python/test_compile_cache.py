"""The cache never serves a stale module, stays within its bound, and suits odd systems."""

import os
import shlex
import shutil
import signal
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opbridge
from opbridge._cuda_architectures import architecture_flags
from support import ROOT, run_python
from support.small_modules import built, by_hand, kernel, script, value_of, written


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def links(tmp_path, monkeypatch):
    """Returns how many modules have been linked."""
    log = written(tmp_path / "links", "")
    counting = f'case " $* " in *" -shared "*) echo >> {shlex.quote(str(log))};; esac'
    monkeypatch.setenv("CXX", str(script(tmp_path / "counting", f'{counting}; exec c++ "$@"')))
    return lambda: len(log.read_text())


@pytest.fixture
def source(tmp_path):
    written(tmp_path / "k.h", "#define K 2\n")
    return written(tmp_path / "k.c", kernel("K", '#include "k.h"'))


def test_no_damage_to_an_index_hides_an_edit(source, cache):
    built(source)
    (index,) = cache.glob("*/index")
    damages = [
        lambda whole: b"",
        lambda whole: whole[:64],
        lambda whole: whole[: whole.index(os.fsencode(source.with_suffix(".h"))) - 33],
        lambda whole: whole.replace(b"k.h\0", b"k.c\0"),
    ]
    for number, damage in enumerate(damages, 3):
        index.write_bytes(damage(index.read_bytes()))
        written(source.with_suffix(".h"), f"#define K {number}\n")
        assert value_of(built(source)) == number
    assert len(list(cache.glob("*/*.so"))) == 1


def test_an_entry_is_mended_whatever_took_a_files_place(source, cache, links):
    built(source)
    for path in [*cache.glob("*/index"), *cache.glob("*/*.so")]:
        path.unlink()
        written(path / "junk", "")
        assert value_of(built(source)) == value_of(built(source)) == 2
    assert links() == 3


@pytest.mark.parametrize(
    ("include", "flags", "new"),
    [
        ('#include "k.h"', [], "src/k.h"),
        ("#include <k.h>", ["-I", "first"], "first/k.h"),
        ("#include <k.h>", ["@flags"], "first/k.h"),
        ("#  include <outer/uses.h>", [], "last/outer/k.h"),
        ('#define NAME "k.h"\n#include NAME', [], "src/k.h"),
        ("", ["-include", "k.h"], "k.h"),
        ("#if __has_include(<z.h>)\n#include <z.h>\n#else\n#define K 2\n#endif", [], "last/z.h"),
        ("#include <k.h>", ["-isystem", "last"], "last/k.h"),
    ],
)
def test_the_header_that_the_compiler_would_now_read_counts(tmp_path, links, include, flags, new):
    written(tmp_path / "last/k.h", "#define K 2\n")
    written(tmp_path / "last/outer/uses.h", '#include "k.h"\n')
    written(tmp_path / "flags", "-Ifirst\n")
    source = written(tmp_path / "src/k.c", kernel("K", include))
    flags = [*flags, "-Ilast"]
    built(source, flags=flags)
    written(tmp_path / "src/unrelated.h", "")
    assert (value_of(built(source, flags=flags)), links()) == (2, 1)
    written(tmp_path / new, "#define K 3\n")
    assert (value_of(built(source, flags=flags)), links()) == (3, 2)


@pytest.mark.parametrize("launcher", ["env inner", "env A=1 nice inner", "wrapper", "disguised"])
def test_the_compiler_behind_a_launcher_counts(tmp_path, monkeypatch, launcher):
    script(tmp_path / "front/wrapper", 'exec inner "$@"')
    # As with ccache's links, nothing in it names the compiler.
    script(tmp_path / "front/disguised", 'PATH=${PATH#*:} exec "${0##*/}" "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}/front:{tmp_path}/back:{os.environ['PATH']}")
    monkeypatch.setenv("CXX", launcher)
    source = written(tmp_path / "k.c", kernel("K"))
    for version in (1, 2):
        name = "disguised" if launcher == "disguised" else "inner"
        script(tmp_path / "back" / name, f'exec c++ -DK={version} "$@"')
        assert value_of(built(source)) == version


def test_a_static_library_counts(tmp_path):
    source = written(tmp_path / "k.c", kernel("part()", "int part(void);"))
    for version in (1, 2):
        written(tmp_path / "part.c", f"int part(void) {{ return {version}; }}")
        subprocess.run(["cc", "-c", "-fPIC", "part.c"], check=True)
        subprocess.run(["ar", "rcs", "libpart.a", "part.o"], check=True)
        assert value_of(built(source, link_flags=["-L.", "-lpart"])) == version


@pytest.mark.parametrize(
    ("in_compiler", "flags"), [("", ["-march=native"]), (" -mtune=native", []), ("", ["@flags"])]
)
def test_native_means_something_else_on_each_machine(tmp_path, monkeypatch, in_compiler, flags):
    pretend = """for word; do shift; case $word in *native|@*) word=-DK=$MACHINE;; esac
        set -- "$@" "$word"; done; echo "$*" >> log; exec c++ "$@" """
    monkeypatch.setenv("CXX", f"{script(tmp_path / 'pretend', pretend)}{in_compiler}")
    written(tmp_path / "flags", "-mcpu=native")
    source = written(tmp_path / "k.c", kernel("K"))
    for machine in (1, 2, 1):
        monkeypatch.setenv("MACHINE", str(machine))
        assert value_of(built(source, flags=flags)) == machine
    assert (tmp_path / "log").read_text().count("-shared") == 2


def bulky(tmp_path, number):
    """It takes about 0.3 MiB of the cache."""
    table = f"volatile const char table[280000] = {{{number}}};"
    return written(tmp_path / f"bulky{number}.c", kernel("table[0]", table))


def test_the_cache_drops_what_has_gone_unused_for_longest(tmp_path, cache, links, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_CACHE_MAX_MB", "1")
    foreign = [written(cache / name, "kept") for name in ("notes", "a" * 32, "b" * 32 + "/data")]
    favourite, first = bulky(tmp_path, 0), built(bulky(tmp_path, 1))
    for number in range(2, 8):
        for entry in cache.iterdir():  # Uses within one tick of the file system's clock would tie.
            os.utime(entry, (0, entry.stat().st_mtime - 60))
        built(favourite)
        built(bulky(tmp_path, number))
        assert sum(path.stat().st_size for path in cache.rglob("*")) <= 2**20
    assert links() == 8
    assert (value_of(first), value_of(built(tmp_path / "bulky1.c")), links()) == (1, 1, 9)
    assert all(path.exists() for path in foreign)
    monkeypatch.setenv("OPBRIDGE_CACHE_MAX_MB", "1GB")
    with pytest.raises(RuntimeError, match="OPBRIDGE_CACHE_MAX_MB is '1GB'"):
        built(favourite)


def test_builds_and_loads_survive_each_others_trimming(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_CACHE_MAX_MB", "0")
    sources = [written(tmp_path / f"{number}.c", kernel(number)) for number in range(3)]
    with ThreadPoolExecutor(6) as pool:
        libraries = list(pool.map(built, sources * 8))
    assert [*map(value_of, libraries)] == [0, 1, 2] * 8


def test_threads_may_load_while_dtensor_is_imported(tmp_path):
    program = """
        import sys, torch.distributed.tensor
        from concurrent.futures import ThreadPoolExecutor
        from support.small_modules import loaded, value_of

        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(6) as pool:
            print({*map(value_of, pool.map(loaded, ["./k.so"] * 100))})
    """
    by_hand(written(tmp_path / "k.c", kernel(3)), tmp_path / "k.so")
    assert run_python(program, cwd=tmp_path, PYTHONPATH=ROOT / "tests").strip() == "{3.0}"


def test_the_cache_folder_may_start_with_a_tilde(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", "~/one")
    built(source)
    monkeypatch.delenv("OPBRIDGE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/two")
    built(source)
    assert sorted(os.listdir(tmp_path / "home")) == ["one", "two"]
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", "~no-such-user/cache")
    with pytest.raises(RuntimeError, match="no home folder ~no-such-user"):
        built(source)


def test_paths_and_flags_need_not_be_utf8(tmp_path, monkeypatch, links):
    folder = tmp_path / os.fsdecode(b"gr\xf6\xdfe")
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(folder / "cache"))
    written(folder / "include/k.h", "#define K 4\n")
    source = written(folder / "k.c", kernel("K", "#include <k.h>"))
    for path in (source, os.fsencode(source)):
        assert value_of(built(path, flags=[f"-I{folder}/include"])) == 4
    assert links() == 1
    assert opbridge.compile(lambda x: x * 3, torch.ones(1))(torch.ones(1)).item() == 3


@pytest.fixture(params=[signal.SIG_DFL, signal.SIG_IGN], ids=["waiting", "ignoring"])
def _either_way_with_children(request):
    old = signal.signal(signal.SIGCHLD, request.param)
    yield
    signal.signal(signal.SIGCHLD, old)


@pytest.mark.usefixtures("_either_way_with_children")
def test_how_the_compiler_ended_is_reported(source, tmp_path, monkeypatch, cache):
    with pytest.raises(RuntimeError, match=r"(?s)the build failed\.\n.*unknown_word"):
        built(written(tmp_path / "bad $(x).c", kernel("unknown_word")))
    dying = 'c++ "$@"; case " $* " in *" -shared "*) kill -TERM $$;; esac'
    monkeypatch.setenv("CXX", str(script(tmp_path / "dying", dying)))
    with pytest.raises(RuntimeError, match=r"killed by signal 15 \(Terminated\)"):
        built(source)
    assert not list(cache.glob("*/*.so"))
    monkeypatch.delenv("CXX")
    assert value_of(built(source)) == 2


@pytest.fixture
def use_one_core():
    allowed = os.sched_getaffinity(0)
    yield lambda: os.sched_setaffinity(0, [min(allowed)])
    os.sched_setaffinity(0, allowed)


def testuse_one_core_runs_one_compiler_at_a_time(source, tmp_path, monkeypatch, use_one_core):
    use_one_core()
    logging = 'echo start >> log; c++ "$@"; echo end >> log'
    monkeypatch.setenv("CXX", str(script(tmp_path / "logging", logging)))
    built([source, *(written(tmp_path / f"{name}.c", f"int {name};") for name in "ab")])
    assert (tmp_path / "log").read_text().split() == ["start", "end"] * 4


def test_generated_code_is_found_again_on_fewer_cores(links, use_one_core):
    def many_kernels(*inputs):
        return [x.softmax(1) for x in inputs]

    inputs = tuple(torch.ones(2, 40 + number) for number in range(12))
    opbridge.compile(many_kernels, inputs)
    use_one_core()
    opbridge.compile(many_kernels, inputs)
    assert links() == 1


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_the_umask_decides_who_may_use_an_entry(source, cache, umask):
    old = os.umask(umask)
    try:
        built(source)
    finally:
        os.umask(old)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o666 for path in cache.rglob("*")} == {
        0o666 & ~umask
    }


def test_a_warm_cache_needs_no_writing(source, cache, links):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in cache.rglob("*")}

    def use():
        assert value_of(built(source)) == 2
        assert opbridge.compile(lambda x: x * 3, torch.ones(1))(torch.ones(1)).item() == 3

    use()
    shutil.rmtree(cache / "sources")
    for path in [cache / "usage", *cache.glob("*/lock")]:
        path.unlink()
    before = snapshot()
    use()
    assert (snapshot(), links()) == (before, 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_build_does_not_hold_its_lock(source, tmp_path, monkeypatch):
    os.mkfifo("started")
    os.mkfifo("resume")
    pausing = 'if mkdir first; then echo > started; read word < resume; fi; exec c++ "$@"'
    monkeypatch.setenv("CXX", str(script(tmp_path / "pausing", pausing)))
    builder = threading.Thread(target=built, args=[source])
    builder.start()
    (tmp_path / "started").read_text()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            files = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
            os._exit(any(file.endswith("/lock") for file in files) or value_of(built(source)) != 2)
        finally:
            os._exit(2)
    (tmp_path / "resume").write_text("\n")
    builder.join()
    assert os.waitpid(child, 0)[1] == 0


#: A file system without locks or nameless files, in a sandbox that cannot punch holes.
PLAIN_SYSTEM = """
    #define _GNU_SOURCE
    #include <errno.h>
    #include <linux/fcntl.h>
    #include <sys/syscall.h>
    long syscall(long, ...);
    static int fail(int cause) { errno = cause; return -1; }
    int fcntl(int file, int command, long argument) {
      return command == F_OFD_SETLKW ? fail(ENOSYS) : syscall(SYS_fcntl, file, command, argument);
    }
    int open(const char* path, int flags, int mode) {
      if ((flags & O_TMPFILE) == O_TMPFILE) return fail(EOPNOTSUPP);
      return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    }
    int fallocate(void) { return fail(EOPNOTSUPP); }
"""


def test_a_system_that_offers_little(source, tmp_path):
    shim = by_hand(written(tmp_path / "shim.c", PLAIN_SYSTEM), tmp_path / "shim.so")
    os.mkfifo("started")
    os.mkfifo("resume")
    pausing = 'if mkdir first; then echo > started; read word < resume; fi; exec c++ "$@"'
    program = """
        import os, resource, signal, torch, opbridge
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        from support.graphs import export, scaling_graph
        from support.small_modules import built, value_of

        with ThreadPoolExecutor(1) as pool:
            overtaken = pool.submit(built, "k.c")
            Path("started").read_text()
            print(value_of(built("k.c")))
            Path("resume").write_text("\\n")
            print(value_of(overtaken.result()))

        net = opbridge.load_graph(export(Path.cwd(), *scaling_graph()))
        os.mkdir("saves")
        if os.fork() == 0:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            net.save("saves/killed.opb")
        os.wait()
        print(len(os.listdir("saves")))
        net.save("saves/next.opb")
        print(*os.listdir("saves"))
    """
    settings = {"CXX": script(tmp_path / "pausing", pausing), "PYTHONPATH": ROOT / "tests"}
    printed = run_python(program, LD_PRELOAD=shim, **settings)
    assert printed.split() == ["2.0", "2.0", "1", "next.opb"]


@pytest.mark.parametrize(
    ("setting", "codes"),
    [
        ("8.0 9.0a;12.0+PTX", ["sm_80", "sm_90a", "sm_120", "compute_120"]),
        ("Ampere;8.6", ["sm_80", "sm_86", "compute_86"]),
        ("Hopper+PTX", ["sm_90", "compute_90"]),
        ("Ampere+Tegra+PTX", ["sm_87", "compute_87"]),
        ("native", ["sm_89"]),
        ("", ["sm_89"]),
    ],
)
def test_cuda_architecture_lists(setting, codes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    monkeypatch.setenv("CUDACXX", "/no/nvcc")
    assert [flag.rpartition("=")[2] for flag in architecture_flags([])] == codes
    assert "-gencode=arch=compute_89,code=sm_89" in architecture_flags(["-arch=native"])


def test_a_gpu_that_is_newer_than_nvcc_gets_ptx(tmp_path, monkeypatch):
    nvcc = script(tmp_path / "nvcc", "echo compute_80 compute_100 compute_90")
    monkeypatch.setenv("CUDACXX", str(nvcc))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "10.0a native")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    assert architecture_flags([]) == [
        "-gencode=arch=compute_100a,code=sm_100a",
        "-gencode=arch=compute_100,code=compute_100",
    ]


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [("8.0 12.0 10.0a", "80-real;100-virtual;100a-real"), ("native", "100-real;100-virtual")],
)
def test_so_it_does_from_the_bundled_kernels(setting, wanted, tmp_path):
    program = f"""
        cmake_minimum_required(VERSION 3.26)
        include("${{root}}/kernels/library/cuda/Architectures.cmake")
        opbridge_cuda_architectures("{setting}" result)
        message("${{result}}")
    """
    nvcc = script(tmp_path / "nvcc", "echo compute_80 compute_100 compute_90")
    settings = [f"-Droot={ROOT}", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    settings.append("-DCMAKE_CUDA_ARCHITECTURES_NATIVE=100-real")
    command = ["cmake", *settings, "-P", written(tmp_path / "try.cmake", program)]
    assert subprocess.run(command, capture_output=True, text=True).stderr.strip() == wanted


def test_an_unknown_cuda_architecture_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 Grace")
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST has 'Grace'"):
        built("any.cu")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_cuda_source_may_export_a_plain_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ada")
    plain = kernel("5").replace('__attribute__((visibility("default")))', "")
    assert value_of(built(written(tmp_path / "k.cu", plain))) == 5


def test_a_link_to_system_headers_may_move(tmp_path):
    source, link = written(tmp_path / "k.c", kernel("V", "#include <v.h>")), tmp_path / "current"
    for value in 1, 2:
        link.unlink(missing_ok=True)
        link.symlink_to(written(tmp_path / f"v{value}/v.h", f"#define V {value}").parent)
        assert value_of(built(source, flags=["-isystem", str(link)])) == value


def test_no_flag_hides_the_systems_headers(tmp_path):
    source = written(tmp_path / "k.c", kernel("V", "#include <v.h>"))
    for value in 1, 2:
        written(tmp_path / "system/v.h", f"#define V {value}")
        assert value_of(built(source, flags=["-isystem", "system", "-MMD"])) == value
