"""Step 2: one pass forward and one back, which say how much each tensor, expert, neuron, layer and token matters."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data.calibration import Calibration
from trimtab.data.rows import Row, count_tokens, first_rows
from trimtab.errors import InputError
from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.safetensors.transfers import upload
from trimtab.layerwise import ranks
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.gradients import head_gradient
from trimtab.layerwise.journal import Journal, LayerLoop
from trimtab.layerwise.model import LayerwiseModel, Pass
from trimtab.layerwise.saved_states import SavedStates
from trimtab.layerwise.token_weights import calibration_pass, token_weights
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.target import Target
from trimtab.prune.fisher import Fisher, RemovalMeter, fisher_metric, needs_metric, removal_costs
from trimtab.prune.observations import Observations, Origin, observe_layer
from trimtab.prune.scores import SCORES
from trimtab.prune.space import SearchSpace
from trimtab.prune.vocabulary import TokenRanking, rank_tokens
from trimtab.quantize.sensitivity import MatrixMeter, Sensitivity, TableMeter, gradient_energy, lasting_share

FISHER_TOKENS = 1024  # the scored tokens of the backward pass, where only pruning needs one


@dataclass(frozen=True)
class Measurements:
    """Each is None where the job has no use for it."""

    observations: Observations | None = None  # rank the experts, the neurons and the layers
    token_ranking: TokenRanking | None = None
    fisher: Fisher | None = None  # guides the search for a shape, and repair
    sensitivity: Sensitivity | None = None  # guides the choice of types, and GPTQ


class Needs(NamedTuple):
    observations: bool
    token_ranking: bool
    fisher: bool
    sensitivity: bool


class Quantizing(NamedTuple):
    """What the backward pass measures for."""

    conversion: TensorMap
    output_side: bool


class ForwardResult(NamedTuple):
    rows: Pass
    weights: ChunkedTensor  # of the tokens
    final_states: ChunkedTensor
    saved: SavedStates


def needs_of(inputs: Inputs, target: Target) -> Needs:
    job = inputs.job
    constraints = inputs.constraints
    axes = [axis for axis, full in constraints.space.full._asdict().items() if target.choices[axis][0] < full]
    searches = bool(axes) and job.goal.needs_search
    prunes = bool(axes) and job.out is not None
    ranks_layers = "layers" in axes and SCORES["layers"][constraints.scores["layers"]] is not None
    selects = searches or prunes or ranks_layers or inputs.reference is not None
    repairs = prunes and constraints.pruning.repair
    return Needs(
        observations=selects and not inputs.saved_observations,
        token_ranking=constraints.vocabulary is not None,
        fisher=searches or (repairs and needs_metric(axes, inputs.checkpoint.family)),
        sensitivity=bool(target.quantizes and inputs.calibration.rows and (job.out or job.goal.needs_search)),
    )


def measure(inputs: Inputs, target: Target, work: Path) -> Measurements:
    needs = needs_of(inputs, target)
    observations = inputs.saved_observations
    if not any(needs):
        return Measurements(observations)
    layerwise = inputs.model.layerwise
    calibration = inputs.calibration
    space = inputs.constraints.space
    journal = Journal(work)

    ranking = None
    fisher = None
    sensitivity = None
    if needs.observations or needs.token_ranking or needs.sensitivity:
        rows, weights = calibration_pass(layerwise, calibration)
        loop = _forward_loop(layerwise, journal, "forward")
        forward = _forward(rows, weights, loop, observes=needs.observations, keeps_states=needs.sensitivity)
        if needs.observations:
            observations = _observations(layerwise, calibration, loop)
        if inputs.constraints.vocabulary:
            vocabulary = inputs.constraints.vocabulary
            head = layerwise.load_head()
            ranking = rank_tokens(vocabulary, head, forward.final_states, calibration, inputs.vocabulary_rows)
            del head
        if needs.sensitivity:
            prunable = space if needs.fisher else None
            quantizing = Quantizing(target.conversion, inputs.uses_output_side) if target.conversion else None
            fisher, sensitivity = _backward(forward, calibration.rows, journal, prunable, quantizing)

    if needs.fisher and not needs.sensitivity:
        few = first_rows(calibration.train, FISHER_TOKENS, scored_only=True)
        rows = layerwise.over(few)
        loop = _forward_loop(layerwise, journal, "forward-few")
        forward = _forward(rows, token_weights(rows, few), loop, observes=False, keeps_states=True)
        fisher, _ = _backward(forward, few, journal, space, None)
    return Measurements(observations, ranking, fisher, sensitivity)


def observe(layerwise: LayerwiseModel, calibration: Calibration, work: Path) -> Observations:
    """Take the observations alone."""
    rows, weights = calibration_pass(layerwise, calibration)
    loop = _forward_loop(layerwise, Journal(work), "forward")
    _forward(rows, weights, loop, observes=True, keeps_states=False)
    return _observations(layerwise, calibration, loop)


def _forward_loop(layerwise: LayerwiseModel, journal: Journal, name: str) -> LayerLoop:
    return journal.loop(name, range(len(layerwise.checkpoint.layers)), "Forward pass")


def _forward(
    rows: Pass, weights: ChunkedTensor, loop: LayerLoop, *, observes: bool, keeps_states: bool
) -> ForwardResult:
    layerwise = rows.layerwise
    states = loop.carried("states", weights) or rows.embed()
    saved = SavedStates(rows, loop, weights)
    for index in loop:
        if keeps_states:
            saved.offer(index, states)
        statistics = None
        if observes:
            states, statistics = observe_layer(rows, layerwise.load(index), states, weights)
        else:
            states = rows.run(layerwise.load(index), states)
        if not states.total(lambda chunk: chunk.float().sum()).isfinite():
            name = layerwise.checkpoint.source.name
            raise InputError(f"{name} gives states that are not finite at layer {index}; restore its weights.")
        loop.finish(statistics, states=states)
    return ForwardResult(rows, weights, states, saved)


def _observations(layerwise: LayerwiseModel, calibration: Calibration, loop: LayerLoop) -> Observations:
    checkpoint = layerwise.checkpoint
    origin = Origin(
        model=checkpoint.source.public_name,
        fingerprint=checkpoint.source.fingerprint,
        calibration_tokens=calibration.tokens,
        calibration_records=sorted(calibration.keys),
        layers=len(checkpoint.layers),
    )
    return Observations(origin, [loop.result(index) for index in range(origin.layers)])


def _backward(
    forward: ForwardResult,
    all_rows: Sequence[Row],
    journal: Journal,
    space: SearchSpace | None,
    quantizing: Quantizing | None,
) -> tuple[Fisher | None, Sensitivity | None]:
    """Measure for pruning if there is a `space` to prune in, and for quantization if `quantizing`."""
    rows = forward.rows
    layerwise = rows.layerwise
    layers = range(len(layerwise.checkpoint.layers))
    calibration_tokens = count_tokens(all_rows)
    scored_tokens = sum(sum(row.scored) for row in all_rows)

    tables = TableMeter(layerwise, quantizing.conversion) if quantizing else None
    loop = journal.loop("backward", layers[::-1], "Backward pass")
    gradient = loop.carried("gradient", forward.final_states) or _backward_head(forward, tables, journal)
    for index in loop:
        gradient, found = _backward_layer(forward, index, gradient, bool(space), quantizing, calibration_tokens)
        for large in found.keys() & {"metric", "outputs"}:
            journal.save(f"{large}-{index}", found.pop(large))
        loop.finish(found, gradient=gradient)
    forward.saved.discard()
    by_layer = [loop.result(index) for index in layers]

    fisher = None
    if space:
        removals = removal_costs([found["removal"] for found in by_layer], space, scored_tokens)
        fisher = Fisher(removals, lambda index: journal.load(f"metric-{index}").to(layerwise.device))
    if not tables:
        return fisher, None

    head_hessian, last_energy = journal.load("head")
    hessians = tables.hessians(gradient, upload(head_hessian, layerwise.device))
    costs = Counter(tables.costs(hessians, rows.embed()))
    for found in by_layer:
        costs.update(found["matrices"])
    by_name = ranks.broadcast({name: cost / (2 * scored_tokens) for name, cost in costs.items()})
    energies = [*(found["energy"] for found in by_layer), last_energy]
    return fisher, Sensitivity(by_name, hessians, energies, lambda index: journal.load(f"outputs-{index}"))


def _backward_head(forward: ForwardResult, tables: TableMeter | None, journal: Journal) -> ChunkedTensor:
    """Return the gradient at the last states. What is measured there is saved, so that a resumed run skips this."""
    gradient = head_gradient(forward.rows, forward.final_states, tables.watch_head if tables else None)
    if tables:
        journal.save("head", [tables.head_hessian(), gradient_energy(forward.rows, gradient)])
    return gradient


def _backward_layer(
    forward: ForwardResult,
    index: int,
    output_gradient: ChunkedTensor,
    for_pruning: bool,
    quantizing: Quantizing | None,
    calibration_tokens: int,
) -> tuple[ChunkedTensor, dict[str, Any]]:
    """Return the gradient at the layer's inputs, and what the meters found on the way."""
    rows = forward.rows
    checkpoint = rows.layerwise.checkpoint
    is_last = index == len(checkpoint.layers) - 1
    after = forward.final_states if is_last else forward.saved.entering(index + 1)
    before = forward.saved.entering(index)
    layer = rows.layerwise.load(index)

    removals = RemovalMeter(rows, layer) if for_pruning else None
    matrices = None
    if quantizing:
        converter = quantizing.conversion.converter
        matrices = MatrixMeter(layer, converter, checkpoint.active_experts, quantizing.output_side)
    taps = [meter.watch_experts for meter in (removals, matrices) if meter]
    with matrices.watching_modules() if matrices else nullcontext():
        gradient = rows.backward(layer, before, output_gradient, taps)

    found: dict[str, Any] = {}
    if matrices:
        lasting = lasting_share(checkpoint, layers_after=len(checkpoint.layers) - 1 - index)
        found["matrices"] = matrices.costs(calibration_tokens, lasting)
        by_name = matrices.output_hessians.items()
        found["outputs"] = {name.removeprefix(f"blk.{index}."): bands.bfloat16() for name, bands in by_name}
        found["energy"] = gradient_energy(rows, gradient)
    if removals:
        found["removal"] = removals.costs(output_gradient, before, after)
        if checkpoint.family.adds_mlp:
            found["metric"] = fisher_metric(rows, output_gradient, after, forward.weights)
    return gradient, found
