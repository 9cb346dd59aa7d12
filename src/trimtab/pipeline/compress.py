"""Step 4: one pass that prunes, repairs and quantizes each layer, making up for the error of all before it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trimtab.layerwise import ranks
from trimtab.layerwise.journal import Journal
from trimtab.pipeline.compressor import compressor_for
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Recipe
from trimtab.pipeline.measure import Measurements
from trimtab.pipeline.target import CompressedModel, Target
from trimtab.prune.plan import Plan
from trimtab.prune.removal import KeptLayer
from trimtab.system.machine import return_freed_memory

COPYING_THREADS = 4  # one thread cannot keep a fast disk busy


def compress(inputs: Inputs, target: Target, measurements: Measurements, recipe: Recipe, work: Path) -> CompressedModel:
    """Write the recipe's model into `work`. A run that was stopped goes on after the last layer that it finished."""
    plan = recipe.plan
    writer = target.writer(recipe, measurements.sensitivity, work)
    journal = Journal(work)
    if any(ranks.all_gather(writer.is_new)):  # what the journal calls finished is not in this output
        journal.forget(writer.name)
    loop = journal.loop(writer.name, plan.kept_layers, _label(plan, bool(writer.quantizer)))
    if loop.is_new:
        writer.start()
    compressor = compressor_for(inputs, measurements, plan, inputs.calibration, loop, writer.quantizer)

    def write(index: int) -> dict[str, Any]:
        layer, kept = compressor.compress_layer(index)
        writer.write_layer(plan.kept_layers.index(index), layer)
        return kept.model_dump()

    if writer.copies_bytes:
        with ThreadPoolExecutor(COPYING_THREADS) as pool:
            for _, result in zip(loop, pool.map(write, loop.remaining), strict=True):
                loop.finish(result)
    else:
        for index in loop:
            result = write(index)
            loop.finish(result, **compressor.streams(index))
            return_freed_memory()

    kept = [KeptLayer(**loop.result(index) | {"neurons": None}) for index in plan.kept_layers]
    observations = measurements.observations if plan.cuts else None
    return CompressedModel(writer.finish(kept), work, kept, loop.result, observations)


def _label(plan: Plan, quantizes: bool) -> str:
    if not plan.cuts:
        return "Quantizing" if quantizes else "Writing"
    if quantizes:
        return "Pruning, repairing and quantizing"
    return "Pruning and repairing" if plan.repair else "Pruning"
