"""Quantized checkpoints of each format, and the values that they stand for. tests/heavy has the libraries' own."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file, save_file

LAYERS = r"(_proj|\.w[123]|\.c_attn|\.c_fc)\.weight$"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Format:
    config: dict
    write: Callable  # from a weight, to its tensors by suffix and its values


def words(codes, bits, order=None):
    """Pack each row, from the lowest bits of a word up."""
    each = 32 // bits
    fields = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    return (fields[..., order or list(range(each))] << torch.arange(0, 32, bits)).sum(2).int()


def tiles(weight, tile, reduce, shuffled=False):
    """A value for each tile, the index that spreads it over the weight, and each input's group."""
    rows, groups = (torch.arange(size) // (step or size) for size, step in zip(weight.shape, tile, strict=True))
    groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(1))] if shuffled else groups
    count = int(groups.max()) + 1
    index = (rows[:, None] * count + groups).flatten()
    grid = torch.zeros((int(rows.max()) + 1) * count).scatter_reduce(0, index, weight.flatten(), reduce)
    return grid.view(-1, count), (rows[:, None], groups), groups.int()


def integers(weight, bits, tile, symmetric, shuffled, dtype):
    high, spread, groups = tiles(weight.abs() if symmetric else weight, tile, "amax", shuffled)
    low, top = -high if symmetric else tiles(weight, tile, "amin", shuffled)[0], 2**bits - 1
    scales = ((high - low) / top).to(dtype)
    zeros = torch.full(low.shape, 2.0 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[spread] + zeros[spread]).round().clamp(0, top)
    return codes, scales, zeros, groups, (codes - zeros[spread]) * scales[spread].float()


def gptq(weight, bits=4, group=32, symmetric=False, shuffled=False, version=1):
    codes, scales, zeros, groups, values = integers(weight, bits, (1, group), symmetric, shuffled, torch.float16)
    qzeros = words(zeros.T, bits) - (words(torch.ones_like(zeros.T), bits) if version == 1 else 0)
    return {".qweight": words(codes, bits).T, ".qzeros": qzeros, ".scales": scales.T, ".g_idx": groups}, values


def awq(weight):
    codes, scales, zeros, _, values = integers(weight, 4, (1, 64), False, False, torch.float16)
    pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {".qweight": pack(codes.T), ".qzeros": pack(zeros.T), ".scales": scales.T}, values


def compressed(weight, bits, tile, symmetric=True, shuffled=False, packed=True, dtype=torch.bfloat16):
    codes, scales, zeros, groups, values = integers(weight, bits, tile, symmetric, shuffled, dtype)
    parts = {".weight_scale": scales} | ({".weight_g_idx": groups} if shuffled else {})
    if packed:
        parts |= {".weight_packed": words(codes, bits), ".weight_shape": torch.tensor(weight.shape)}
    else:
        parts |= {".weight": (codes - 128).char(), ".input_scale": torch.ones(1)}
    if not symmetric:
        parts[".weight_zero_point"] = words(zeros.T, bits).T if packed else (zeros - 128).char()
    return parts, values


def fp8(weight, tile, name=".weight_scale", exponents=False):
    largest, spread, _ = tiles(weight.abs(), tile, "amax")
    scales = (largest / 448).log2().ceil().exp2() if exponents else largest / 448
    codes = (weight / scales[spread]).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = scales.to(torch.float8_e8m0fnu) if exponents else scales if any(tile) else scales.view(())
    return {".weight": codes, name: stored}, codes.float() * scales[spread]


def mxfp4(weight):
    largest, spread, _ = tiles(weight.abs(), (1, 32), "amax")
    exponents = (largest / 6).log2().ceil()
    codes = ((weight / exponents.exp2()[spread])[..., None] - E2M1).abs().argmin(2)
    parts = {".weight_packed": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), ".weight_scale": (exponents + 127).byte()}
    return parts, E2M1[codes] * exponents.exp2()[spread]


def groups_of(layout, *groups):
    named = {f"group_{index}": {"targets": [target], "weights": own} for index, (target, own) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": named, "ignore": ["lm_head"]}


def one_group(layout, write, **weights):
    return Format(groups_of(f"{layout}-quantized", ("Linear", weights)), write)


def gptq_format(bits, group, symmetric=False, shuffled=False, version=1):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric, "desc_act": shuffled}
    write = partial(gptq, bits=bits, group=group, symmetric=symmetric, shuffled=shuffled, version=version)
    return Format(config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), write)


W4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
FORMATS = {
    "W4A16": one_group("pack", partial(compressed, bits=4, tile=(1, 64)), **W4),
    "W4A16 asymmetric act-order": one_group(
        "pack",
        partial(compressed, bits=4, tile=(1, 64), symmetric=False, shuffled=True, dtype=torch.float16),
        **W4,
        symmetric=False,
        actorder="group",
    ),
    "W8A16": one_group("pack", partial(compressed, bits=8, tile=(1, 0), dtype=torch.float32), strategy="channel"),
    "W8A8": one_group(
        "int", partial(compressed, bits=8, tile=(1, 0), packed=False, dtype=torch.float32), strategy="channel"
    ),
    "W8A8 asymmetric tensor": one_group(
        "int",
        partial(compressed, bits=8, tile=(0, 0), packed=False, symmetric=False, dtype=torch.float16),
        strategy="tensor",
        symmetric=False,
    ),
    "FP8 tensor": one_group("float", partial(fp8, tile=(0, 0)), type="float", strategy="tensor"),
    "FP8 channel": one_group("float", partial(fp8, tile=(1, 0)), type="float", strategy="channel"),
    "FP8 block": one_group(
        "float", partial(fp8, tile=(16, 32)), type="float", strategy="block", block_structure=[16, 32]
    ),
    "MXFP4": one_group("mxfp4-pack", mxfp4, type="float", num_bits=4, strategy="group", group_size=32),
    "AWQ": Format({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}, awq),
    "GPTQ 4": gptq_format(4, 64, symmetric=True),
    "GPTQ 4 act-order": gptq_format(4, 64, shuffled=True),
    "GPTQ 4 v2": gptq_format(4, 64, version=2),
    "GPTQ 8 channel": gptq_format(8, 0),
    "block FP8": Format(
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, tile=(128, 128), name=".weight_scale_inv"),
    ),
    "block FP8 exponents": Format(
        {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        partial(fp8, tile=(32, 32), name=".weight_scale_inv", exponents=True),
    ),
    "tensor FP8": Format({"quant_method": "fp8", "activation_scheme": "static"}, partial(fp8, tile=(0, 0))),
}


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def rewrite(source, out, config, write):
    """A quantized copy of a model, and a float32 one with the same values. `write` takes a name and a tensor."""
    settings, stored, widened = json.loads((source / "config.json").read_text()), {}, {}
    for key, tensor in load_file(source / "model.safetensors").items():
        parts, widened[key] = write(key, tensor.float()) or ({key: tensor}, tensor.float())
        stored |= parts
    for name in ("quantized", "widened"):
        shutil.copytree(source, out / name)
    return save(out / "quantized", stored, settings | {"quantization_config": config}), save(
        out / "widened", widened, settings
    )


def layers_in(*choices):
    """For `rewrite`: each layer in the first of these (pattern, format) that matches its name."""

    def write(key, weight):
        if form := next((FORMATS[name] for pattern, name in choices if re.search(pattern, key)), None):
            transposed = ".c_" in key  # GPT-2's layers
            parts, values = form.write(weight.T.contiguous() if transposed else weight)
            return {
                key.removesuffix(".weight") + part: parts[part] for part in parts
            }, values.T if transposed else values
        return None

    return write


def gpt_oss_experts(key, stack):
    """For `rewrite`. The class holds them as [experts, inputs, outputs], and the file the other way round."""
    if key.endswith(("gate_up_proj", "down_proj")):
        parts, values = mxfp4(stack.mT.flatten(0, 1))
        shape = (len(stack), stack.shape[2], -1)
        blocks, scales = parts[".weight_packed"].view(*shape, 16), parts[".weight_scale"].view(shape)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values.view(shape).mT
    return None


def fp8_stacks(key, stack):
    """For `rewrite`: experts that are stored as one tensor, in "block FP8"."""
    if stack.dim() == 3:
        parts, values = zip(*map(FORMATS["block FP8"].write, stack), strict=True)
        names = {key: ".weight", f"{key}_scale_inv": ".weight_scale_inv"}
        return {name: torch.stack([own[part] for own in parts]) for name, part in names.items()}, torch.stack(values)
    return None


def llama4_experts(key, stack):
    """For `rewrite`: stacks of [inputs, outputs] as a linear layer for each expert and part, in "FP8 channel"."""
    if stack.dim() != 3:
        return None
    block, _, stacked = key.rpartition(".")
    names, stored, values = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked], {}, []
    for index, expert in enumerate(stack):
        for name, weight in zip(names, expert.T.chunk(len(names)), strict=True):
            parts, own = FORMATS["FP8 channel"].write(weight)
            stored |= {f"{block}.{index}.{name}{part}": tensor for part, tensor in parts.items()}
            values.append(own)
    return stored, torch.cat(values).view(stack.mT.shape).mT
