"""The files that load_graph opens and that save writes."""

import json
import platform
import resource
import signal

import pytest
import torch

import opbridge
from support import ROOT, built_module, fresh_namespace, run_python
from support.graphs import PACKED, Graph, export, params_bytes, scaling_graph, write_files

ONES = torch.ones(3)
SCALED = [20, 40, 60]


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path, *scaling_graph())


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return export(tmp_path_factory.mktemp("export"), *scaling_graph())


@pytest.mark.parametrize("flags", [(), ("-DUNDEFINED_NAMES",)])
def test_an_export_and_its_bundle_need_nothing_else(tmp_path, flags):
    library = export(tmp_path, *scaling_graph(), *flags)
    net = opbridge.load_graph(library)
    library.unlink()
    net.gain.data.mul_(2)
    net.save(tmp_path / "modèle 1.opb")
    del net
    assert opbridge.load_graph(tmp_path / "modèle 1.opb")(ONES).tolist() == [40, 80, 120]


def test_params_replace_weights_and_an_extra_one_is_ignored(tmp_path):
    extra = {"unused": torch.ones(5, dtype=torch.int8), "gain": ONES}
    (tmp_path / "new.params").write_bytes(params_bytes(extra))
    net = opbridge.load_graph(export(tmp_path, *scaling_graph()), params=tmp_path / "new.params")
    assert net(ONES).tolist() == [2, 4, 6]


@pytest.mark.parametrize("bundled", [False, True])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gian": ONES}, "named 'gian', so it would keep its old 'layer.0.weight', 'gain'"),
        ({"layer.0.weight": ONES, "gian": ONES}, "named 'gian', so it would keep its old 'gain'"),
        ({"gain": ONES, "unpacked": torch.ones(2, 4)}, "'unpacked', so .* 'layer.0.weight'"),
        ({"gain": ONES, "narrow": ONES.half()}, "'narrow', so .* 'layer.0.weight'"),
        ({"other": torch.ones(5, dtype=torch.int8)}, "named 'other'"),
        ({f"w{at}": ONES for at in range(10)}, "'w7' and 2 more"),
    ],
)
def test_misnamed_params_never_leave_the_old_weights(tmp_path, library, bundled, given, message):
    if bundled:
        opbridge.load_graph(library).save(library := tmp_path / "net.opb")
    (tmp_path / "new.params").write_bytes(params_bytes(given))
    with pytest.raises(RuntimeError, match=rf"new\.params: .*{message}.*get_params"):
        opbridge.load_graph(library, params=tmp_path / "new.params")


def test_params_may_give_some_weights_or_all_and_more(tmp_path, library):
    every = {"layer.0.weight": ONES, "gain": ONES}
    for given, expected in [
        ({}, SCALED),
        ({"gain": ONES}, [2, 4, 6]),
        (every | {"y": ONES}, [2] * 3),
    ]:
        (tmp_path / "new.params").write_bytes(params_bytes(given))
        assert (
            opbridge.load_graph(library, params=tmp_path / "new.params")(ONES).tolist() == expected
        )


def test_misnamed_params_never_leave_a_linked_weight(tmp_path):
    graph = Graph()
    x, gain = graph.argument("x", [2]), graph.argument("gain", [2])
    graph.arguments.append(len(graph.nodes))
    linked = graph.add({"op": "null", "name": "p0", "inputs": []}, [([2], "float32", 77)])
    text = graph.json(graph.call("multiply", graph.call("multiply", x, gain), linked))
    ones = torch.ones(2)
    with pytest.raises(RuntimeError, match="named 'w', so it would keep its old 'p0'"):
        opbridge.load_graph(**write_files(tmp_path, text, {"gain": ones, "w": ones}))
    net = opbridge.load_graph(**write_files(tmp_path, text, {"gain": ones}))
    assert net(ones).tolist() == [5, 6]
    net.save(tmp_path / "net.opb")
    (tmp_path / "new.params").write_bytes(params_bytes({"p0": ones}))
    with pytest.raises(RuntimeError, match="'p0' differs from the one that is built into"):
        opbridge.load_graph(tmp_path / "net.opb", params=tmp_path / "new.params")


def test_params_cannot_replace_a_frozen_weight(tmp_path):
    opbridge.compile(torch.nn.Linear(3, 2), ONES[None], freeze=True).save(tmp_path / "net.opb")
    (tmp_path / "new.params").write_bytes(params_bytes({"bias": torch.ones(2)}))
    with pytest.raises(RuntimeError, match=r"no weight named 'bias'.*compile again"):
        opbridge.load_graph(tmp_path / "net.opb", params=tmp_path / "new.params")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are for x86-64")
def test_a_bundle_of_version_1_loads_and_saves_unchanged(tmp_path):
    stored = ROOT / "tests/graph/data/version_1_x86_64.opb"
    net = opbridge.load_graph(stored)
    net.save(tmp_path / "again.opb")
    assert net(ONES).tolist() == SCALED
    assert (tmp_path / "again.opb").read_bytes() == stored.read_bytes()


def test_graph_json_as_editors_save_it(tmp_path):
    text, weights = scaling_graph(["é:0", "gain"])
    files = write_files(tmp_path, text, weights)
    tidied = json.dumps(json.loads(text), indent="\t", sort_keys=True, ensure_ascii=False)
    files["path"].write_text(tidied + "\n", encoding="utf-8-sig", newline="\r\n")
    assert opbridge.load_graph(**files)(ONES).tolist() == SCALED
    files["path"].write_text(tidied, encoding="utf-16")
    with pytest.raises(RuntimeError, match="in UTF-8"):
        opbridge.load_graph(**files)


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda f: {"path": f["params"]}, "it is a params file"),
        (lambda f: {"path": f["module"]}, "it has kernels but no graph"),
        (lambda f: {"path": f["path"]}, "it is a graph without kernels"),
        (lambda f: f | {"path": f["module"]}, "it holds its own kernels"),
        (lambda f: f | {"params": f["path"]}, "graph.json: at byte 0: it is not a params file"),
        (lambda f: f | {"module": f["path"]}, "graph.json: .*shared library"),
        (lambda f: f | {"path": f["path"].parent}, "regular file"),
        (lambda f: f | {"params": "absent.params"}, "absent.params: .*No such file"),
    ],
)
def test_a_file_in_the_wrong_place_is_named(files, choose, message):
    with pytest.raises(RuntimeError, match=message):
        opbridge.load_graph(**choose(files))


@pytest.mark.parametrize("gain", [torch.ones(4), torch.ones(3, dtype=torch.int32)])
def test_a_weight_of_another_type_is_named(tmp_path, gain):
    text, weights = scaling_graph()
    with pytest.raises(RuntimeError, match=r"params: tensor 'gain' is .* needs float32\[3\]"):
        opbridge.load_graph(**write_files(tmp_path, text, weights | {"gain": gain}))


def test_a_library_that_is_cut_short_is_refused(tmp_path):
    whole = export(tmp_path, *scaling_graph()).read_bytes()
    for size in range(0, len(whole) // 2, 499):
        (tmp_path / "cut.so").write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match=r"cut\.so: "):
            opbridge.load_graph(tmp_path / "cut.so")


def test_a_library_that_needs_more_of_tvm_is_refused_by_name(files):
    flags = ["-DUNDEFINED_NAMES", "-DTVMFuncCall=TVMArrayAlloc"]
    with pytest.raises(RuntimeError, match="it needs TVMArrayAlloc from TVM's runtime"):
        opbridge.load_graph(**files | {"module": built_module(PACKED, *flags)})


def test_a_failed_save_leaves_the_old_file_whole(files, tmp_path):
    net, path = opbridge.load_graph(**files), tmp_path / "net.opb"
    path.write_text("old")
    before = set(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"net\.opb: .*File too large"):
            net.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    with pytest.raises(RuntimeError, match="is float64"):
        net.double().save(path)
    assert (path.read_text(), set(tmp_path.iterdir())) == ("old", before)


def test_weights_are_held_once_while_they_load(tmp_path):
    text, weights = scaling_graph(size=2**22)
    files = write_files(tmp_path, text, weights)
    opbridge.load_graph(**files).save(tmp_path / "net.opb")
    printed = run_python(
        """
        import re, sys, opbridge
        from pathlib import Path
        def kilobytes(key):
            return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
        kept = []
        for path, options in [
            ("graph.json", {"module": sys.argv[1], "params": "graph.params"}),
            (sys.argv[2], {}),
            ("net.opb", {}),
        ]:
            before = kilobytes("VmRSS")
            kept.append(opbridge.load_graph(path, **options))
            print((kilobytes("VmHWM") - before) / 2**15)
        """,
        files["module"],
        export(tmp_path, text, weights),
        cwd=tmp_path,
    )
    assert [*map(float, printed.split())] == pytest.approx([1, 1, 1], abs=0.2)


def test_a_graph_of_absurd_size_loads_without_allocating(tmp_path):
    graph = Graph()
    value = graph.call("add_one", graph.argument("x", [2**36]))
    net = opbridge.load_graph(**write_files(tmp_path, graph.json(graph.call("add_one", value))))
    assert f"an arena of {2**38} bytes" in net.explain()


def test_a_kernel_that_may_be_from_tvm_0_7_to_0_9_gets_128_byte_alignment():
    ops = {"add_one": "(x: float32[N]) -> (y: float32[N])"}
    lib = opbridge.load(built_module(PACKED), namespace=fresh_namespace(), ops=ops)
    x = torch.arange(20.0)
    for part in (x, x[16:]):
        assert torch.equal(lib.add_one(part), part + 1)


def test_a_path_is_not_cut_at_a_nul(tmp_path):
    path = export(tmp_path, *scaling_graph())
    with pytest.raises(RuntimeError, match="after a NUL"):
        opbridge.load_graph(f"{path}\0x")
    with pytest.raises(RuntimeError, match="after a NUL"):
        opbridge.load_graph(path).save(f"{path}\0x")
