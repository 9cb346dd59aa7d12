"""Says when a flag that is off by default would pay."""

from trimtab.formats.gguf.names import TABLES
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Recipe
from trimtab.pipeline.sizes import SizeModel
from trimtab.system.terminal import note

LARGE_SHARE = 1 / 4  # of a file
KEPT_SHARE = 1 / 4  # of the tokens, which the advice goes by


def suggest_vocabulary(inputs: Inputs, sizes: SizeModel, recipe: Recipe) -> None:
    """Trimming is never the default, since text with the tokens that go is spelled in more of the others."""
    if inputs.constraints.vocabulary or not inputs.calibration.rows:
        return
    tables = sizes.tables(inputs.checkpoint.config.vocab_size)
    options = ((name, option) for name in TABLES[:2] for option in tables.get(name, ()))
    size = sum(option.size for name, option in options if option.type == recipe.types[name])
    if size > LARGE_SHARE * recipe.bytes:
        note(
            f"The tokens' rows take {size / recipe.bytes:.0%} of this file. If your work keeps to a few languages or "
            f"subjects, `shrink --vocabulary {KEPT_SHARE:.0%}` would leave about {(1 - KEPT_SHARE) * size / 1e6:,.1f} "
            "MB more to the layers, and `--vocabulary auto` weighs that against what the dropped tokens lose."
        )
