"""Quantizes matrices and tiny models, and decodes them again, with each format's own library."""

import json
import re
import shutil
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.tiny import change_json, read_json, read_tensors, write_tensors

TILE = [16, 16]


class CompressedTensors:
    def __init__(self, format_name, preset=None, **weights):
        self.compressor = BaseCompressor.get_value_from_registry(format_name)
        weights = preset_name_to_scheme(preset, ["Linear"]).weights if preset else QuantizationArgs(**weights)
        self.scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        groups = {"group_0": self.scheme.model_dump(mode="json")}
        self.config = {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}

    def encode(self, matrix):
        args = self.scheme.weights
        rows, columns = matrix.shape
        height, width = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
        blocks = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width))
        blocks = blocks.unflatten(0, (-1, height))
        state = {"weight": matrix}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        scale, zero = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale")
        )
        scale = scale.flatten() if args.strategy == "tensor" else scale
        state = self.compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero.view_as(scale)}, self.scheme
        )
        return {f".{name}": tensor for name, tensor in state.items()}

    def decode(self, parts):
        state = {ending[1:]: tensor for ending, tensor in parts.items()}
        return self.compressor.decompress(state, self.scheme)["weight"].float()


NVFP4 = CompressedTensors("nvfp4-pack-quantized", "NVFP4A16")
MXFP4 = CompressedTensors("mxfp4-pack-quantized", "MXFP4A16")


class ModelOpt:
    """compressed-tensors' NVFP4 under other names, with the reciprocal of its global scale."""

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}  # noqa: RUF012

    def encode(self, matrix):
        parts = NVFP4.encode(matrix)
        scales = {".weight_scale_2": 1 / parts[".weight_global_scale"][0], ".input_scale": torch.tensor(0.5)}
        return {".weight": parts[".weight_packed"], ".weight_scale": parts[".weight_scale"]} | scales

    def decode(self, parts):
        renamed = {".weight_packed": parts[".weight"], ".weight_global_scale": 1 / parts[".weight_scale_2"][None]}
        return NVFP4.decode(renamed | {".weight_scale": parts[".weight_scale"]})


class BlockFp8:
    def __init__(self, scale_format="float"):
        self.config = {"quant_method": "fp8", "weight_block_size": TILE, "scale_fmt": scale_format}
        self.quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**self.config))

    def encode(self, matrix):
        return Fp8Quantize(self.quantizer).convert({".weight": matrix})

    def decode(self, parts):
        return Fp8Dequantize(None)._dequantize_one(parts[".weight"], parts[".weight_scale_inv"], torch.float32)


class DeepseekFp4:
    config = BlockFp8().config

    def encode(self, matrix):
        parts = MXFP4.encode(matrix)
        return {
            ".weight": parts[".weight_packed"].view(torch.int8),
            ".scale": parts[".weight_scale"].view(torch.float8_e8m0fnu),
        }

    def decode(self, parts):
        return Fp8Dequantize(None)._dequantize_one(parts[".weight"], parts[".scale"], torch.float32)


class GptOss:
    config = {"quant_method": "mxfp4"}  # noqa: RUF012

    def encode(self, matrix):
        parts = MXFP4.encode(matrix)
        return {"_blocks": parts[".weight_packed"].unflatten(1, (-1, 16)), "_scales": parts[".weight_scale"]}

    def decode(self, parts):
        return convert_moe_packed_tensors(parts["_blocks"][None], parts["_scales"][None], dtype=torch.float32)[0].T


FORMATS = {
    "fp8-block": BlockFp8(),
    "fp8-block-ue8m0": BlockFp8("ue8m0"),
    "fp8-block-ct": CompressedTensors("float-quantized", type="float", strategy="block", block_structure=TILE),
    "fp8-channel": CompressedTensors("float-quantized", "FP8_DYNAMIC"),
    "fp8-tensor": CompressedTensors("float-quantized", "FP8"),
    "nvfp4": NVFP4,
    "nvfp4-modelopt": ModelOpt(),
    "mxfp4": MXFP4,
    "mxfp4-deepseek": DeepseekFp4(),
    "mxfp4-gpt-oss": GptOss(),
    "int4": CompressedTensors("pack-quantized", num_bits=4, group_size=16),
    "int4-asymmetric": CompressedTensors("pack-quantized", num_bits=4, group_size=16, symmetric=False),
    "int8-packed": CompressedTensors("pack-quantized", num_bits=8, strategy="channel"),
    "int8": CompressedTensors("int-quantized", num_bits=8, strategy="channel"),
}
MATRIX = re.compile(r"(.*\.(?:[qkvo]_proj|gate_proj|up_proj|down_proj|w[123]))\.weight$")
FUSED = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)$")


def quantize_model(folder, name):
    form = FORMATS[name]
    tensors = {}
    for key, tensor in read_tensors(folder).items():
        fused = FUSED.match(key)
        if fused:  # GPT-OSS's, which are stored transposed
            members = [form.encode(matrix.T.contiguous()) for matrix in tensor]
            tensors |= {fused[1] + ending: torch.stack([one[ending] for one in members]) for ending in members[0]}
        elif (found := MATRIX.match(key)) and not isinstance(form, GptOss) and ".attn." not in key:
            tensors |= {found[1] + ending: part for ending, part in form.encode(tensor).items()}
        else:
            tensors[key] = tensor
    write_tensors(folder, tensors)
    change_json(folder, {"quantization_config": form.config})
    return folder


def decode_model(folder, name, into):
    """Write a copy that stock transformers loads, decoded by the format's library."""
    form = FORMATS[name]
    tensors = read_tensors(folder)
    endings = list(form.encode(torch.ones(32, 32)))
    for stem in {key.removesuffix(endings[0]) for key in tensors if key.endswith(endings[0])}:
        if all(stem + ending in tensors for ending in endings):
            parts = {ending: tensors.pop(stem + ending) for ending in endings}
            if FUSED.match(stem):
                members = (dict(zip(parts, one, strict=True)) for one in zip(*parts.values(), strict=True))
                tensors[stem] = torch.stack([form.decode(one).T for one in members])
            else:
                tensors[f"{stem}.weight"] = form.decode(parts)
    shutil.copytree(folder, into)
    write_tensors(into, tensors)
    config = {key: value for key, value in read_json(folder).items() if key != "quantization_config"}
    (into / "config.json").write_text(json.dumps(config))
    return into
