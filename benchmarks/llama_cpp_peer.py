"""Converts a LLaMA with tied embeddings for llama.cpp, and runs that with its default settings."""

import json
import math
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where Hugging Face rotates the halves of a head.
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        yield str(names.get_name(name, try_suffixes=[".weight"])), weight.detach()


def _describe(writer: gguf.GGUFWriter, config: Any, tokenizer: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])


class LlamaCpp:
    def __init__(self, model: Any, tokenizer: Any, precision: str, folder: Path) -> None:
        self._path, self._tokenizer = folder / f"{precision}.gguf", tokenizer
        writer = gguf.GGUFWriter(self._path, "llama")
        _describe(writer, model.config, tokenizer)
        for name, weight in _weights(model):
            kind = gguf.GGMLQuantizationType[_TYPES[precision] if weight.dim() == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _run(self, program: str, *options: object) -> subprocess.CompletedProcess[str]:
        command = [program, "-m", self._path, "-t", torch.get_num_threads(), *options]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)

    def loss(self, tokens: Tensor, count: int) -> float:
        """Over the second half of the first ``count`` tokens. It wants at least twice as many."""
        text = self._path.with_suffix(".txt")
        text.write_text(self._tokenizer.decode(tokens), encoding="utf-8")
        done = self._run("llama-perplexity", "-f", text, "-c", count, "--chunks", 1, "--no-escape")
        return math.log(float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[0]))

    def seconds_per_token(self, depth: int) -> float:
        done = self._run("llama-bench", "-p", 0, "-n", 32, "-d", depth, "-r", 9, "-o", "json")
        return 1 / float(torch.tensor(json.loads(done.stdout)[0]["samples_ts"]).median())
