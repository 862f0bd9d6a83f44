"""The script that started ethosc, with only its two Arm imports changed. They were:

    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

It follows the report at https://github.com/pytorch/executorch/issues/16779, where this mean stayed
on the CPU. It writes the quantized program, the .pte and partitioner.log into out_dropin/.
"""

import logging
from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.extension.export_util.utils import save_pte_program
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from ethosc import (
    EthosUCompileSpec,
    EthosUPartitioner,
    EthosUQuantizer,
    get_symmetric_quantization_config,
)

folder = Path("out_dropin")
folder.mkdir(exist_ok=True)

log = logging.getLogger("executorch.backends.arm.tosa.partitioner")
log.setLevel(logging.INFO)
log.addHandler(logging.FileHandler(folder / "partitioner.log", mode="w"))


class Mean(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(dim=(1, 2), keepdim=True)


torch.manual_seed(0)
model = Mean().eval()
inputs = (torch.rand(1, 256, 400),)

spec = EthosUCompileSpec(
    target="ethos-u55-128",
    system_config="Ethos_U55_High_End_Embedded",
    memory_mode="Shared_Sram",
    extra_flags=["--output-format=raw", "--debug-force-regor"],
)
quantizer = EthosUQuantizer(spec)
quantizer.set_global(get_symmetric_quantization_config())

prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
prepared(*inputs)
quantized = torch.export.export(convert_pt2e(prepared), inputs)
torch.export.save(quantized, folder / "mean.pt2")

edge = to_edge_transform_and_lower(
    quantized,
    partitioner=[EthosUPartitioner(spec)],
    compile_config=EdgeCompileConfig(_check_ir_validity=True),
)
program = edge.to_executorch(config=ExecutorchBackendConfig(extract_delegate_segments=False))
save_pte_program(program, str(folder / "mean.pte"))
