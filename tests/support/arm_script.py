"""The steps of a script for ExecuTorch's Arm backend, with the drop-in classes."""

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ethosc
from ethosc import (
    EthosUCompileSpec,
    EthosUPartitioner,
    EthosUQuantizer,
    get_symmetric_quantization_config,
)

SPEC = EthosUCompileSpec("ethos-u55-128")


def int8_quantizer(**options):
    return EthosUQuantizer(SPEC).set_global(get_symmetric_quantization_config(**options))


def quantized(model, samples, quantizer):
    prepared = prepare_pt2e(
        torch.export.export(model, samples[0]).module(check_guards=False), quantizer
    )
    for sample in samples:
        prepared(*sample)
    return torch.export.export(convert_pt2e(prepared), samples[0])


def lowered(program, spec=SPEC, checks=None, **options):
    partitioner = EthosUPartitioner(spec, checks)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], **options)
    return edge, partitioner.reports[0]


def simulated(edge, sample):
    return ethosc.simulate(edge.to_executorch().buffer, [x.numpy() for x in sample])


def small_cnn():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 5))
    return nn.Sequential(stem, nn.Conv2d(8, 8, 3, 2), nn.Hardswish(), head).eval()
