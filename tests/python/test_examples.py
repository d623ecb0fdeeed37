"""The examples, and every Python block of the README and the manual, run as written."""

import os
import re
import subprocess
import sys

import pytest

from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_a_users_own_op():
    assert "passes gradcheck: True" in run_example("softplus/run.py")


def test_the_demo_learns_with_the_loss_curve_of_pytorch():
    output = run_example("train_llama.py", "--steps", "12")
    first, last, _ = map(float, re.search(r"^opbridge +(\d.*)", output, re.M)[1].split())
    assert last < first - 1
    assert float(re.search(r"at most (\S+)\.", output)[1]) < 1e-3


def test_the_force_field_learns(tmp_path):
    output = run_example("force_field.py", "--steps", "400", "--plot", tmp_path / "fit.png")
    assert float(re.search(r"forces is (\S+)%", output)[1]) < 15
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """The real model's first layers, since its other ones would only take time."""
    transformers = pytest.importorskip("transformers")
    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smollm")
    if os.environ.get("OPBRIDGE_TEST_PRETRAINED"):
        return name
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=3)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_bundle_generates_eagers_text(smollm):
    output = run_example("generate_text.py", "--tokens", "20", "--model", smollm)
    ours, eager = re.findall(r"tokens/s: (.*)", output)
    assert ours == eager
    assert len(ours) > len("'Gravity is'") + 20


def test_fine_tuning_a_pretrained_model(smollm, tmp_path):
    options = f"--model={smollm}", "--steps=2", "--length=16", f"--plot={tmp_path / 'run.png'}"
    output = run_example("finetune_smollm.py", *options)
    plain, ours = ([*map(float, row.split())] for row in re.findall(r"losses: (.*)", output))
    assert len(ours) == 2
    assert ours == pytest.approx(plain, abs=2e-3)
    assert "left alone" not in output
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_shows_the_example():
    assert (ROOT / "examples/softplus/softplus.cpp").read_text() in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_manual(page, tmp_path):
    """A block's info string may end with a file name, under which it is saved first."""
    blocks = re.findall(r"^```(\w+) *(\S*)\n(.*?)^```", page.read_text(), re.M | re.S)
    for _, name, text in blocks:
        if name:
            (tmp_path / name).write_text(text)
    run_python("\n".join(text for kind, _, text in blocks if kind == "python"), cwd=tmp_path)
