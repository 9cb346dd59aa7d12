"""`trimtab tune`: the lossy techniques that pay on this machine and on the user's text."""

from pathlib import Path

from pydantic import BaseModel, Field

from trimtab.commands.engine_options import LossyOptions, lossy_flags
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.engine.lossy_config import LayerWork, LossyConfig, TuningTrial
from trimtab.options import TextOptions
from trimtab.system.paths import expanded
from trimtab.system.progress import overall
from trimtab.values import FEWEST_TOKENS, Location, Names


class TuneOptions(LossyOptions, TextOptions):
    holdout: Names = Field(
        default=[], description="Data to confirm the setting on. By default a fifth of --data is held out."
    )
    max_kl: float = Field(
        default=0.05, gt=0, description="The most mean KL divergence from the file run exactly, in nats."
    )
    tokens: int = Field(default=1024, ge=FEWEST_TOKENS, description="Tokens on which a setting is confirmed.")
    out: Location = Field(description="The GGUF to write.")


class TuneResult(BaseModel):
    """The figures are the held-out text's. If nothing gained, they are the exact model's, and `tokens` is 0."""

    out: str = ""
    report: str = ""
    max_kl: float
    setting: LossyConfig = Field(default_factory=LossyConfig)
    speedup: float = 1
    kl: float = 0
    kl_interval: tuple[float, float] | None = None
    top1: float = 1
    tokens: int = 0
    layers: list[LayerWork] = []
    trials: list[TuningTrial]

    def describe(self) -> str:
        if not self.tokens:
            return f"Nothing that was tried is faster within a KL of {self.max_kl:g}, so nothing is enabled."
        interval = " (95% interval {:.3f} to {:.3f})".format(*self.kl_interval) if self.kl_interval else ""
        return (
            f"Enabled: {self.setting.describe()}. On {self.tokens:,} held-out tokens it decodes "
            f"{self.speedup:.2f} times as fast, with a KL of {self.kl:.4f}{interval} and the same first choice on "
            f"{self.top1:.1%}."
        )


def tune(options: TuneOptions) -> TuneResult:
    """Find the fastest lossy setting of the engine within a KL budget, and store it in a copy of the GGUF."""
    from trimtab.engine.loading import open_gguf
    from trimtab.engine.tuning.report import render_tuning
    from trimtab.engine.tuning.tuner import Tuner
    from trimtab.system.outputs import check_free, check_room, publish_text

    with overall("calibrate", "search") as steps:
        check_free(options.out, *filter(Path.is_dir, [expanded(options.model)]))
        splits = split_records(read_data(options.data, options.columns), read_data(options.holdout, options.columns))
        model = open_gguf(options.model, options.quant)
        check_room(options.out, model.file.size)

        tuner = Tuner(
            model,
            splits,
            lossy_flags(options),
            options.tokens,
            options.threads,
            options.context,
            options.sequence_length,
        )
        steps.begin("search")
        chosen = tuner.find_fastest(options.max_kl)
        result = TuneResult(max_kl=options.max_kl, trials=tuner.trials)
        figures = tuner.test_figures
        if chosen and figures:
            result.setting = chosen.setting
            result.speedup = chosen.speedup
            result.layers = tuner.work(chosen.setting)
            result.kl = figures.kl
            result.kl_interval = figures.kl_interval
            result.top1 = figures.top1
            result.tokens = figures.tokens

        out = tuner.save(result.setting, options.max_kl, result.kl, result.speedup, options.out)
        page = render_tuning(
            model.file.path.name, result.describe(), options.max_kl, result.trials, chosen, result.layers
        )
        result.out = str(out)
        result.report = str(publish_text(page, out.with_name(f"{out.stem}-report.html")))
        return result
