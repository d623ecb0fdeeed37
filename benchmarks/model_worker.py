"""One contestant of benchmarks/models.py. Answers each line of its input with a line of JSON.

Each runtime is imported only in its own process, and gets the input's exact shape if it can use it.
"""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[], Any]


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@dataclass
class Case:
    model: str
    threads: int
    folder: Path
    inputs: list[Any]
    import_megabytes: float = 0

    def imported(self) -> None:
        self.import_megabytes = megabytes("VmRSS")


def _in_torch(case: Case, load: Callable[[], Any]) -> Run:
    import torch

    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    case.imported()
    net, inputs = load(), [torch.tensor(x) for x in case.inputs]
    return lambda: net(*inputs)


def with_opbridge(case: Case, precision: str = "float32") -> Run:
    import opbridge

    path = case.folder / f"{case.model}-{precision}.opb"
    return _in_torch(case, lambda: opbridge.load_graph(path))


def with_eager(case: Case, prepare: Callable[[Any], Any] = lambda model: model) -> Run:
    import harness
    import model_zoo

    harness.pin_allocator()
    return _in_torch(case, lambda: prepare(model_zoo.build(case.model)))


def with_inductor(case: Case, prepare: Callable[[Any], None] = lambda model: None) -> Run:
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    import torch._inductor

    def compiled(model: Any) -> Any:
        prepare(model)
        return torch.compile(model)

    return with_eager(case, compiled)


def with_torchao(case: Case) -> Run:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    return with_inductor(case, partial(quantize_, config=Int8DynamicActivationInt8WeightConfig()))


def with_onnx_runtime(case: Case, precision: str = "float32") -> Run:
    import onnxruntime

    case.imported()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    for name, extent in zip(("batch", "tokens"), case.inputs[0].shape, strict=False):
        options.add_free_dimension_override_by_name(name, extent)
    session = onnxruntime.InferenceSession(case.folder / f"{case.model}-{precision}.onnx", options)
    feed = {given.name: x for given, x in zip(session.get_inputs(), case.inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def with_openvino(case: Case, **hints: str) -> Run:
    import openvino

    core = openvino.Core()
    case.imported()
    model = core.read_model(case.folder / f"{case.model}-float32.onnx")
    model.reshape({at: list(x.shape) for at, x in enumerate(case.inputs)})
    settings = {"INFERENCE_NUM_THREADS": case.threads, **hints}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(case.inputs, share_inputs=True, share_outputs=True)[0]


LOADERS: dict[str, Callable[[Case], Run]] = {
    "opbridge": with_opbridge,
    "eager": with_eager,
    "Inductor": with_inductor,
    "ONNX Runtime": with_onnx_runtime,
    "OpenVINO float32": partial(with_openvino, INFERENCE_PRECISION_HINT="f32"),
    "opbridge bfloat16": partial(with_opbridge, precision="bfloat16"),
    "OpenVINO": with_openvino,
    "opbridge int8": partial(with_opbridge, precision="int8"),
    "ONNX Runtime int8": partial(with_onnx_runtime, precision="int8"),
    "torchao int8": with_torchao,
}


def seconds(run: Run) -> float:
    """The median over a sixth of a second, or one call if that takes longer."""
    times: list[float] = []
    while sum(times) < 1 / 6:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def main() -> None:
    contestant, model, batch, threads, folder = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    recorded = np.load(Path(folder, f"{model}-{batch}.npz"))
    inputs = [recorded[name] for name in recorded if name.startswith("arr_")]
    case, expected = Case(model, int(threads), Path(folder), inputs), recorded["expected"]
    run = LOADERS[contestant](case)
    questions: dict[str, Run] = {
        "error": lambda: float(
            np.linalg.norm(np.asarray(run()) - expected) / np.linalg.norm(expected)
        ),
        "seconds": lambda: seconds(run),
        "memory": lambda: (megabytes("VmHWM"), case.import_megabytes),
    }
    for question in sys.stdin:
        print(json.dumps(questions[question.strip()]()), file=answers, flush=True)


if __name__ == "__main__":
    main()
