"""What the adapters add to a ViT in multiply-accumulates and parameters, by fvcore: the paper's Table VI."""

import math
from typing import Any

import timm
import torch
from fvcore.nn import FlopCountAnalysis, parameter_count
from fvcore.nn.jit_handles import get_shape
from report import Row, options, publish

import fas


def _attention(inputs: list[Any], _: Any) -> int:
    shape = get_shape(inputs[0])
    return 2 * math.prod(shape) * shape[-2]


def count(vit: torch.nn.Module, device: torch.device) -> tuple[int, int]:
    analysis = FlopCountAnalysis(vit.to(device).eval(), torch.zeros(1, 3, 224, 224, device=device))
    analysis.set_op_handle("aten::scaled_dot_product_attention", _attention)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    return analysis.total(), parameter_count(vit)[""]


def measure(backbone: str, device: torch.device) -> Row:
    vit = timm.create_model(backbone, num_classes=2)
    macs, parameters = count(vit, device)
    adapted_macs, adapted_parameters = count(fas.add_adapters(vit, kernels="reference"), device)
    return {
        "backbone": backbone,
        "GMACs": macs / 1e9,
        "added MMACs": (adapted_macs - macs) / 1e6,
        "added MACs %": 100 * (adapted_macs / macs - 1),
        "parameters": parameters,
        "added parameters": adapted_parameters - parameters,
        "added parameters %": 100 * (adapted_parameters / parameters - 1),
    }


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--models", nargs="+", default=["tiny", "small", "base", "large"])
    given = parser.parse_args()
    publish("overhead", [measure(f"vit_{size}_patch16_224", given.device) for size in given.models], given)
