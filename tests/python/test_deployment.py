"""The examples that leave the checkout: a C++ program, and a wheel of kernels."""

import shutil
import subprocess
import sys

import torch
import torch.nn.functional as F

import opbridge
from support import ROOT, run_python
from support.graphs import build_and_run


def libraries_of(binary):
    return subprocess.check_output(["ldd", binary], text=True)


def test_a_program_without_python_runs_an_op_a_package_and_a_bundle(tmp_path):
    project = ROOT / "examples/cpp_program"
    subprocess.run([sys.executable, project / "export.py"], cwd=tmp_path, check=True)

    lines = (line.split(":") for line in build_and_run(project, tmp_path).splitlines())

    printed = {title: torch.tensor([*map(float, text.split())]) for title, text in lines}
    model = F.softplus(torch.tensor([-1.0, 0, 3])) + 1
    expected = {"op": F.softplus(torch.linspace(-1, 1, 3)), "package": model, "bundle": model}
    torch.testing.assert_close(printed, expected)
    assert "libpython" not in libraries_of(tmp_path / "program")


def test_a_wheel_of_kernels_is_tied_to_no_python_or_pytorch(tmp_path):
    project = shutil.copytree(ROOT / "examples/kernel_wheel", tmp_path / "project")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    setting = f"--config-settings=cmake.define.opbridge_DIR={opbridge.cmake_dir()}"
    subprocess.run(
        [*pip, "wheel", "--no-build-isolation", "--no-deps", setting, "-w", tmp_path, project],
        check=True,
    )
    (wheel,) = tmp_path.glob("squared_relu-1.0-py3-none-linux_*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")

    program = """
        import torch
        from squared_relu import squared_relu
        x = torch.tensor(3.0, requires_grad=True)
        squared_relu(x).backward()
        print(x.grad.item())
        """
    assert run_python(program, cwd=tmp_path / "site") == "6.0"
    assert "libtorch" not in libraries_of(tmp_path / "site/squared_relu/kernels.so")
