"""Modules without a manifest, which build in a few hundredths of a second."""

import subprocess

import torch

import opbridge
from support import fresh_namespace

OPS = {"value": "(x: float32[N]) -> (y: float32[N])"}


def kernel(expression, before=""):
    """C or C++ for the op `value`, which sets each element to `expression` of `x[i]`."""
    return f"""
        #include <opbridge/abi.h>
        {before}
        #ifdef __cplusplus
        extern "C"
        #endif
        __attribute__((visibility("default"))) int value(OpbridgeValue* args) {{
          const DLTensor *in = (DLTensor*)args[0].pointer, *out = (DLTensor*)args[1].pointer;
          const float* x = (const float*)in->data;
          for (int64_t i = 0; i < in->shape[0]; ++i) ((float*)out->data)[i] = {expression};
          return 0;
        }}
    """


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def script(path, body):
    written(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return path


def by_hand(source, output, *flags):
    compiler = "cc" if source.suffix == ".c" else "c++"
    include = f"-I{opbridge.include_dir()}"
    subprocess.run(
        [compiler, "-shared", "-fPIC", include, source, "-o", output, *flags], check=True
    )
    return output


def value_of(lib):
    return lib.value(torch.zeros(1)).item()


def loaded(path):
    return opbridge.load(path, namespace=fresh_namespace(), ops=OPS)


def built(sources, **options):
    return opbridge.load_source(sources, namespace=fresh_namespace(), ops=OPS, **options)
