"""Checks a module through every witness. All lowering tests go through `check`."""

import atexit
import functools
import math
import random
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ethosc import ir, sim
from ethosc.backend.vela import Vela
from ethosc.data.samples import SampleReader
from ethosc.graph.layers import Layer
from ethosc.graph.traits import Trait
from ethosc.importers import import_model
from ethosc.ir import INT8, INT16
from ethosc.lower.driver import Lowering
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import CompiledRegion, prepared
from ethosc.pipeline.stages import build
from ethosc.pipeline.verify import WORKED_AROUND
from ethosc.pipeline.verify import check as check_bytes
from ethosc.quantize.config import QuantConfig
from ethosc.target import resolve
from ethosc.transform.blocks import in_blocks
from ethosc.transform.legalize import first_form, legalize
from ethosc.transform.variants import variants
from ethosc.tune import Trial

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
CHIPS = (
    U55,
    "ethos-u55-32",
    U85,
    "ethos-u65-512",
    "ethos-u55-256",
    U65,
    "ethos-u85-128",
    "ethos-u55-64",
)


class Fn(nn.Module):
    """A function of some layers and the inputs, as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


@functools.cache
def vela_for(target):
    """Starting one takes longer than most checks."""
    vela = Vela(resolve(target))
    atexit.register(vela.__exit__)
    return vela


def samples_for(*shapes, count=4, offset=0.0, seed=0):
    torch.manual_seed(seed)
    return [tuple(torch.randn(shape) + offset for shape in shapes) for _ in range(count)]


def sqnr(wanted, actual):
    wanted, actual = (torch.as_tensor(x).detach().double().numpy() for x in (wanted, actual))
    assert wanted.shape == actual.shape
    noise = np.sum((wanted - actual) ** 2)
    return 10 * math.log10(max(np.sum(wanted**2), 1e-300) / noise) if noise else math.inf


def source_of(module, sample):
    module = module if isinstance(module, nn.Module) else Fn(module)
    exported = torch.export.export(module.eval(), sample)
    return import_model(exported, None, SampleReader(None, []), [])


def quant_for(wide):
    return QuantConfig({False: INT8, True: INT16, None: None}[wide])


def built(module, samples, target=U55, wide=False, **options):
    """The compile, short of writing a file. Its first choice has passed the check on its bytes."""
    options = Options(resolve(target), **{"quant": quant_for(wide), **options})
    result = build(source_of(module, samples[0]), samples, options, [])
    assert not any(WORKED_AROUND in note for note in result.report.notes), result.report.notes
    return result


def outputs_of(result, target, samples):
    """For each sample, the model's outputs as the TOSA reference model computes them.

    The IR before any rewrite, the IR after all of them, and the simulator must give the same bits.
    """

    vela = vela_for(target)

    def run_region(region, inputs):
        compiled = region.compiled
        outputs = vela.run_reference(compiled, inputs)
        witnesses = [region.evaluate, compiled.graph.evaluate, sim.Simulator(compiled.payload).run]
        for witness in witnesses:
            for theirs, reference in zip(witness(inputs), outputs, strict=True):
                np.testing.assert_array_equal(np.ravel(theirs), np.ravel(reference))
        return outputs

    outputs, signature = [None], result.plan.signature
    own = replace(signature, state=signature.own_state)
    with torch.no_grad():
        for sample in samples:
            outputs.append(result.plan.run(own.fed_back(sample, outputs[-1]), run_region))
    return [each[: len(signature.results)] for each in outputs[1:]]


def varied(graph, limits, choices):
    """With some of the whole-graph rewrites that the tuner tries."""
    for variant in (functools.partial(in_blocks, steps=2), *variants(limits)):
        graph = variant(graph) if choices.random() < 0.5 else graph
    return graph


def check_other_forms(result, target, seed, tuned=True):
    """The forms that the tuner passed over must be right too, since elsewhere it may pick them."""
    choices = random.Random(seed)
    vela = vela_for(target)
    for region, delegate in zip(result.plan.regions, result.artifact.program.regions, strict=True):
        graph = prepared(region.region.graph)
        others = [(varied(graph, vela.target.limits, choices), lambda _, x: choices.choice(x))]
        for each, choose in others + [(graph, first_form)] * tuned:
            legal = legalize(each, vela.target.limits, choose)
            trial = Trial(vela.compile(legal.graph.verify(), profile=True), legal.kept)
            check_bytes(CompiledRegion(region.region, trial), delegate.test_inputs)


def check(module, *shapes, samples=None, target=U55, wide=False, db=30.0, agreement=0.9, **options):
    """Asserts that the module is one delegate, bit-exact in every witness, and close to float."""
    samples = samples or samples_for(*shapes)
    module = module if isinstance(module, nn.Module) else Fn(module)
    result = built(module, samples, target, wide, **options)
    assert result.report.fully_delegated, result.report.fallbacks
    with torch.no_grad():
        wanted = [torch.utils._pytree.tree_leaves(module(*(x.clone() for x in s))) for s in samples]
    actual = outputs_of(result, target, samples)
    for theirs, ours in zip(zip(*wanted, strict=True), zip(*actual, strict=True), strict=True):
        theirs, ours = torch.stack(theirs), torch.stack(ours)
        assert theirs.dtype == ours.dtype
        if theirs.is_floating_point():
            assert sqnr(theirs, ours) >= db
        else:
            assert (theirs == ours).float().mean() >= agreement
    return result


def check_each_op(result, target, sample):
    """Float PyTorch checks each lowering alone, on the very values that the NPU gave it.

    Rounding that a later op magnifies, or that flips a comparison, cannot hide or fake a fault so.
    """
    plan = result.plan
    structure, model = result.candidate.storage.structure, plan.model
    lowering = Lowering(result.candidate.storage, resolve(target).limits, {})
    for call in model.calls:
        if call.inputs and call not in plan.reasons:
            lowering.lower(call)
    stored = {c: lowering.value(c) for c in model.calls if lowering.has(c)}
    feeds = {value.node: call for call, value in lowering.inputs.items()}
    given = [*sample, *plan.signature.initial_state]
    exact, rounded = dict(zip(model.inputs, given, strict=True)), {}
    levels = {}
    for call in model.calls:
        chain = structure.source.get(call)
        if call.inputs:
            exact[call] = _as_chosen(call, result.candidate).compute(
                lambda x, chain=chain: (
                    exact[x] if chain and x is not chain else rounded.get(x, exact[x])
                )
            )
        if call not in stored:
            continue
        value, wanted = stored[call], exact[call].double().numpy()
        for node in ir.postorder([value.node], lambda node: () if node in levels else node.inputs):
            if node in feeds and node not in levels:
                levels[node] = value.quant.quantize(wanted)
            elif node not in levels:
                levels[node] = np.asarray(node.op.evaluate(*(levels[x] for x in node.inputs)))
        actual = value.quant.dequantize(levels[value.node])
        rounded[call] = torch.as_tensor(actual).to(call.dtype)
        if call.is_float:
            wanted = np.clip(np.nan_to_num(wanted), value.quant.low, value.quant.high)
            if call.has(Trait.NORM) and (source := stored.get(call.args[0])):
                actual = np.where(_is_faint(call, rounded, source.quant), wanted, actual)
            spread = max(
                (np.sqrt(np.mean(x**2)) for x in (wanted, *_terms(call, rounded))), default=0
            )
            error = np.sqrt(np.mean((actual - wanted) ** 2))
            assert error <= value.quant.scale + _bias_rounding(call, stored) + 0.03 * spread, (
                f"{call.origin} {call.op}: {error} of {spread}"
            )
        else:
            assert np.mean(actual != wanted) <= 0.05 + 1 / wanted.size, f"{call.origin} {call.op}"


def _as_chosen(call, candidate):
    """A layer with the weights that the quantizer chose. Its bias makes up for earlier errors."""
    if (weights := candidate.weights.get(call)) is None or weights.remainder:
        return call
    layer = Layer(call)
    assert sqnr(layer.weight, weights.real) > 9
    constants = (torch.as_tensor(x, dtype=call.dtype) for x in (weights.real, weights.bias))
    return layer.with_constants(*constants).call


def _bias_rounding(call, stored):
    """Half a step of the sum, as docs/limits.md says. That shows only in a result whose whole range
    is within a few of its input's steps."""
    if call.op is not torch.ops.aten.addcmul.default:
        return 0
    _, x, gain = call.args
    return stored[x].quant.scale * float(gain.abs().max()) / 254 if x in stored else 0


def _is_faint(norm, rounded, quant):
    """The rows that span too few steps, for which docs/limits.md promises nothing."""
    x, axes = rounded[norm.args[0]].numpy(), tuple(range(-len(norm.args[1]), 0))
    if norm.op is torch.ops.aten.layer_norm.default:
        x = x - x.mean(axes, keepdims=True)
    steps = 6 if quant.dtype is INT16 else 0.25
    return np.sqrt((x**2).mean(axes, keepdims=True)) < steps * quant.scale


def _terms(call, rounded):
    """Rounded weights err in proportion to what they weigh, however small the result."""
    weighs = call.has(Trait.WEIGHTED) or "upsample" in str(call.op)
    return (
        [rounded[call.args[0]].double().numpy() / 3] if weighs and call.args[0] in rounded else []
    )
