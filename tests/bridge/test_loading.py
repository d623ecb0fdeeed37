"""Loading modules, and refusing what is not one."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import opbridge
from support import ROOT, built_module, fresh_namespace, run_python

VERSIONED = "tests/bridge/modules/versioned.cpp"
PLAIN = "tests/kernels/modules/plain.c"
VADD = "(a: T[...], b: T[...]) -> (c: T[...])"


def load_plain(**ops):
    return opbridge.load(built_module(PLAIN), namespace=fresh_namespace(), ops=ops)


def test_a_plain_module_with_mangled_names():
    assert load_plain(vadd=VADD).vadd(torch.ones(2, 2), torch.eye(2)).tolist() == [[2, 1], [1, 2]]


def test_call_clauses_adapt_and_wire_foreign_kernels():
    clause = "= foreign_scale({}, {}, factor, true, N)"
    lib = load_plain(
        flip="(x: float32[N], factor: float) -> (y: float32[N]) " + clause.format("y", "x"),
        flip_backward="(grad_y: float32[N], factor: float) -> (grad_x: float32[N])"
        + clause.format("grad_x", "grad_y"),
    )
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = lib.flip(x, 3)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([-3, -6], [-3, -3])


def test_plain_modules_get_the_bool_that_tvm_expects():
    lib = load_plain(dtype_bits="(x: T[...]) -> (bits: float32[1])")
    assert [lib.dtype_bits(torch.ones(1, dtype=t)).item() for t in (bool, torch.uint8)] == [1, 8]


@pytest.mark.parametrize(("op", "text"), [("complain", "not to my liking"), ("sulk", "returned 7")])
def test_errors_of_plain_kernels(op, text):
    lib = load_plain(**{op: "(x: T[...]) -> ()"})
    with pytest.raises(RuntimeError, match=f"::{op}: the kernel failed: .*{text}"):
        getattr(lib, op)(torch.ones(1))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"zz": "(x: T[...]) -> (y T[...])"}, "(y T[...])\n" + " " * 20 + "^"),
        ({"zz": VADD}, "has no kernel named zz"),
        ({"zz": "vadd" + VADD}, "starts with another name"),
        ({"lambda": VADD + "= vadd"}, "that name is reserved"),
        ({"a-b": VADD}, "cannot name an op"),
        ({"vadd_backward": "(grad_z: T[...]) -> (grad_a: T[...]) = sulk"}, "'grad_z' is not a"),
    ],
)
def test_one_bad_op_registers_none(bad, message):
    namespace = fresh_namespace()
    with pytest.raises(RuntimeError, match=re.escape(message)):
        opbridge.load(built_module(PLAIN), namespace=namespace, ops={"vadd": VADD} | bad)
    assert not hasattr(getattr(torch.ops, namespace), "vadd")


def test_only_the_modules_own_symbols_count():
    module = built_module(PLAIN, "-Wl,--no-as-needed", "-lm")
    with pytest.raises(RuntimeError, match="has no kernel named exp"):
        opbridge.load(module, namespace=fresh_namespace(), ops={"exp": "(x: T[...]) -> ()"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda good: None, "No such file"),
        (lambda good: b"", "not a shared library"),
        (lambda good: b"int main() {}", "not a shared library"),
        (lambda good: good[: len(good) // 2], "cut short"),
        (lambda good: good[:18] + b"\x08\x00" + good[20:], "another processor"),
    ],
)
def test_files_that_are_no_module(tmp_path, content, message):
    path = tmp_path / "módulo.so"
    data = content(built_module(VERSIONED).read_bytes())
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(RuntimeError, match=f"módulo.so: .*{message}"):
        opbridge.load(path, namespace=fresh_namespace())


def module_from(tmp_path, text, *flags):
    source = tmp_path / "module.c"
    source.write_text(text)
    return built_module(source, *flags)


def test_a_newer_abi(tmp_path):
    manifest = json.dumps(json.dumps({"abi_major": 2, "abi_minor": 0}))
    module = module_from(tmp_path, f"const char* opbridge_manifest(void) {{ return {manifest}; }}")
    with pytest.raises(RuntimeError, match=r"kernel ABI 2\.0, but this opbridge has 1\.1"):
        opbridge.load(module, namespace=fresh_namespace())


def test_an_undefined_symbol(tmp_path):
    module = module_from(tmp_path, "int absent(void); int f(void) { return absent(); }")
    with pytest.raises(RuntimeError, match="cannot load it: undefined symbol: absent"):
        opbridge.load(module, namespace=fresh_namespace(), ops={"f": VADD})


def test_a_dependency_beside_the_module(tmp_path):
    shutil.copy(built_module(PLAIN), tmp_path / "libbeside.so")
    flags = f"-L{tmp_path}", "-lbeside", "-Wl,-rpath,$ORIGIN"
    module = module_from(tmp_path, "int sulk(); int f(void) { return sulk() + 1; }", *flags)
    lib = opbridge.load(
        shutil.copy(module, tmp_path), namespace=fresh_namespace(), ops={"f": "(x: T[...]) -> ()"}
    )
    with pytest.raises(RuntimeError, match="returned 8"):
        lib.f(torch.ones(1))


def test_signatures_come_from_exactly_one_place():
    with pytest.raises(RuntimeError, match="it has no manifest"):
        opbridge.load(built_module(PLAIN), namespace=fresh_namespace())
    with pytest.raises(RuntimeError, match="carries its own signatures"):
        opbridge.load(built_module(VERSIONED), namespace=fresh_namespace(), ops={"scale": VADD})


@pytest.mark.parametrize("namespace", ["aten", "opbridge", "class", "a::b", "", "naïve"])
def test_bad_namespaces(namespace):
    with pytest.raises(RuntimeError, match=f"'{namespace}'"):
        opbridge.load(built_module(VERSIONED), namespace=namespace)


def test_somebody_elses_op_is_left_alone():
    namespace = fresh_namespace()
    theirs = torch.library.Library(namespace, "DEF")
    theirs.define("scale(Tensor x) -> Tensor")
    with pytest.raises(RuntimeError, match="another op already has this name"):
        opbridge.load(built_module(VERSIONED), namespace=namespace)


def test_the_plugin_alone():
    output = run_python(
        """
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        torch.ops.opbridge.load_module(sys.argv[2], "alone")
        x = torch.ones(1, requires_grad=True)
        torch.ops.alone.scale(x).backward()
        print(x.grad.item(), "opbridge" in sys.modules)
        """,
        opbridge.plugin_path(),
        built_module(VERSIONED),
    )
    assert output == "2.0 False"


def test_modules_need_neither_pytorch_nor_opbridge():
    bundled = Path(opbridge.plugin_path()).with_name("opbridge_ops.so")
    for module in (bundled, built_module(VERSIONED)):
        needs = subprocess.check_output(["nm", "-DCu", module], text=True)
        dynamic = subprocess.check_output(["readelf", "-d", module], text=True)
        needs += "".join(re.findall(r"NEEDED.*", dynamic))
        assert "libc.so" in needs
        assert not re.search(r"torch|c10|at::|opbridge|Py|libcuda", needs)


THIS_TORCH = ".".join(torch.__version__.split(".")[:2])


def test_the_package_names_both_pytorch_versions():
    output = run_python(
        """
        import torch
        torch.__version__ = "2.99.0"
        try:
            import opbridge
        except ImportError as error:
            print(error)
        """
    )
    assert f"built for PyTorch {THIS_TORCH}, but this is PyTorch 2.99" in output


def test_the_plugin_alone_names_both_pytorch_versions():
    home = Path(torch.__file__).parent
    flags = f"-I{home}/include", '-DOPBRIDGE_TORCH_VERSION="2.9"', f"-L{home}/lib", "-ltorch_cpu"
    output = run_python(
        """
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        try:
            torch.ops.opbridge.load_module("any.so", "any")
        except RuntimeError as error:
            print(error)
        """,
        built_module(ROOT / "bridge/plugin/plugin.cpp", *flags),
    )
    assert f"built for PyTorch 2.9, but this is PyTorch {THIS_TORCH}" in output
