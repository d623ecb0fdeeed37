"""Libraries that a real TVM exported give that TVM's results, bit for bit."""

import subprocess
import tarfile
from pathlib import Path

import pytest
import torch

import opbridge
from support import ROOT, fresh_namespace, run_python
from support.exports import exported, recorded, tvm_python
from support.graphs import as_list, build_and_run

VECTORS = "(a: T[...], b: T[...])"


def check(net, name):
    inputs, expected = recorded(name)
    torch.testing.assert_close(as_list(net(**inputs)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["mlp", "int8", "several", "resnet18", "c_target", "system", "linked_params"]
)
def test_an_export_its_three_files_and_its_bundle(name, tmp_path):
    library = exported(name)
    net = opbridge.load_graph(library)
    check(net, name)
    graph, params = library.with_suffix(".json"), library.with_suffix(".params")
    check(opbridge.load_graph(graph, module=library, params=params), name)
    net.save(tmp_path / "net.opb")
    del net
    check(opbridge.load_graph(tmp_path / "net.opb"), name)


def test_two_models_with_the_same_kernel_names_stay_apart():
    system = opbridge.load_graph(exported("system"))
    other = opbridge.load_graph(exported("system").with_name("system_other.so"))
    check(system, "system")
    assert not torch.equal(other(**recorded("system")[0]), recorded("system")[1][0])


def test_a_system_library_linked_into_a_program(tmp_path):
    with tarfile.open(exported("system").with_name("system_other.tar")) as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "main.cpp").write_text(
        """
        #include <ATen/ops/ones.h>
        #include <opbridge/graph.h>
        int main() {
          auto executor = opbridge::GraphFactory::system_library().create_executor();
          executor.set_input("data", at::ones({1, 16}));
          executor.run();
          printf("%a", executor.get_output(0).const_data_ptr<float>()[0]);
        }
        """
    )
    build = (ROOT / "tests/graph/program/CMakeLists.txt").read_text()
    (tmp_path / "CMakeLists.txt").write_text(build)
    printed = build_and_run(tmp_path, tmp_path, *tmp_path.glob("*.o"))
    loaded = opbridge.load_graph(exported("system").with_name("system_other.so"))
    assert float.fromhex(printed) == loaded(torch.ones(1, 16))[0, 0]


def test_an_aot_export_is_refused_by_name():
    with pytest.raises(RuntimeError, match="AotExecutorFactory"):
        opbridge.load_graph(exported("aot"))


def test_single_kernels_load_as_ops():
    ops = {
        "vadd": f"{VECTORS} -> (c: T[...])",
        "less": f"{VECTORS} -> (c: bool[...])",
        "mirror": "(x: float32[N]) -> (y: float32[N])",
        "uniform": "(like: float32[4]) -> (y: float32[4])",
    }
    lib = opbridge.load(exported("kernels"), namespace=fresh_namespace(), ops=ops)
    a, b = torch.randn(2, 32, 32)

    assert torch.equal(lib.vadd(a.T, b), a.T + b)
    assert torch.equal(lib.vadd(a.half(), b.half()), a.half() + b.half())
    assert torch.equal(lib.less(a, b), a < b)
    assert torch.equal(lib.mirror(a.flatten()), a.flatten().flip(0) * 2 + 1)
    with pytest.raises(RuntimeError, match=r"mirror: the kernel failed: .*1024"):
        lib.mirror(a[0])
    with pytest.raises(RuntimeError, match=r"tvm\.contrib\.random\.uniform"):
        lib.uniform(torch.ones(4))


@pytest.mark.parametrize("tvm_first", [True, False])
def test_a_real_tvm_in_the_same_process(tvm_first):
    """Both run the same files, in turns. TVM's names are global, as its Python package has them."""
    find = "import tvm._ffi.base as base; print(base._LIB._name)"
    library = subprocess.check_output([tvm_python(), "-c", find], text=True).strip()
    printed = run_python(
        (Path(__file__).parent / "beside_tvm.py").read_text(),
        library,
        int(tvm_first),
        *map(exported, ["mlp", "several", "system", "c_target"]),
    )
    assert printed.split() == ["True"] * 8
