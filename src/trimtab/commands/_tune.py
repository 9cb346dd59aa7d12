"""`trimtab tune`."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.commands.lossy import most_skipped, with_flags
from trimtab.commands.runtime import open_plan
from trimtab.commands.tune import TuneOptions, TuneResult
from trimtab.data.files import read_data
from trimtab.data.splits import split_records
from trimtab.engine.lossy_config import LayerCalibration, LossyConfig, Trial
from trimtab.engine.model import Engine, choose_context
from trimtab.engine.shortcuts import Shortcuts
from trimtab.engine.tuned import KEY, Tuning, signature
from trimtab.engine.tuning import measuring
from trimtab.engine.tuning.calibration import calibrate
from trimtab.engine.tuning.report import render_tuning
from trimtab.engine.tuning.search import ladders, search
from trimtab.errors import InputError
from trimtab.evaluate.figures import Figures
from trimtab.gguf.copy import copy_with_text
from trimtab.outputs import check_free, check_room, publish_file, publish_text
from trimtab.paths import expanded
from trimtab.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

TIMED_SHARE = 1 / 4  # of the tokens, in each trial
LEAST_GAIN = 1.02  # less than this is the timing's noise
CONFIRMATIONS = 3  # settings that the held-out text may turn down


def run(options: TuneOptions) -> TuneResult:
    check_free(options.out, *filter(Path.is_dir, [expanded(options.model)]))
    splits = split_records(read_data(options.data, options.field), read_data(options.holdout, options.field))
    plan = open_plan(options)
    check_room(options.out, plan.file.path.stat().st_size)
    given = with_flags(LossyConfig(), options, plan) if options.turns_a_technique_on else None
    tokenizer, context = GgufTokenizer(plan.file), choose_context(plan.hparams, options.context)
    fit, choose, held_out = (
        measuring.samples_of(records, tokenizer, context, options.tokens)
        for records in (splits.train, splits.validation + splits.train, splits.test)
    )
    if not (fit and held_out):
        raise InputError("Too little text: give --data at least 5 different records, or 8 KB of text.")

    engine = Engine(plan, options.threads, context, shortlists=True, sparse=True)
    most = 0 if options.skip_layers == "off" else most_skipped(options, plan.hparams.depth)
    tuner = _Tuner(engine, calibrate(engine, fit, given.needs_losses if given else most > 0), options)
    if given:
        tuner.confirm(given, held_out)
    else:
        left_on = [
            one for one in ladders(plan, most) if with_flags(one.setting(one.levels[0]), options, plan) != LossyConfig()
        ]
        tuner.trials += search(left_on, lambda named: tuner.measure(named, choose), options.max_kl)
        tuner.confirm_the_fastest(held_out)

    result = tuner.result(held_out)
    tuning = Tuning(
        tensors=signature(plan.file),
        calibration=tuner.calibration,
        max_kl=options.max_kl,
        **{name: getattr(result, name) for name in ("setting", "kl", "speedup")},
    )
    out = publish_file(lambda staged: copy_with_text(plan.file, KEY, tuning.model_dump_json(), staged), options.out)
    chosen = tuner.trials[-1] if tuner.confirmed else None
    page = render_tuning(plan.file.path.name, result.describe(), options.max_kl, result.trials, chosen, result.layers)
    result.out, result.report = str(out), str(publish_text(page, out.with_name(f"{out.stem}-report.html")))
    return result


class _Tuner:
    def __init__(self, engine: Engine, calibration: list[LayerCalibration], options: TuneOptions) -> None:
        self.engine, self.calibration, self.options = engine, calibration, options
        self.trials: list[Trial] = []
        self.confirmed: Figures | None = None  # of the last trial

    def shortcuts(self, setting: LossyConfig) -> Shortcuts:
        return Shortcuts(self.engine.hparams.depth, setting, self.calibration)

    def measure(self, named: Sequence[tuple[str, LossyConfig]], samples: Sequence[measuring.Sample]) -> list[Trial]:
        candidates, trials = [self.shortcuts(setting) for _, setting in named], []
        found = measuring.losses(self.engine, samples, candidates)
        for (technique, setting), shortcuts, figures in zip(named, candidates, found, strict=True):
            speedup = measuring.speedup(self.engine, samples, shortcuts, int(TIMED_SHARE * self.options.tokens))
            trials.append(_trial(technique, setting, figures, speedup))
        return trials

    def confirm(self, setting: LossyConfig, held_out: Sequence[measuring.Sample]) -> None:
        note("Confirming on held-out text")
        figures, speedup = measuring.decoded(self.engine, held_out, self.shortcuts(setting))
        self.trials.append(_trial("held out", setting, figures, speedup))
        if figures.kl <= self.options.max_kl and speedup >= LEAST_GAIN:
            self.confirmed = figures

    def confirm_the_fastest(self, held_out: Sequence[measuring.Sample]) -> None:
        """When the held-out text loses more than the search's did, what is left must be that much further inside."""
        left, allowed = [trial for trial in self.trials if trial.speedup >= LEAST_GAIN], self.options.max_kl
        for _ in range(CONFIRMATIONS):
            if self.confirmed or not (left := [trial for trial in left if trial.kl <= allowed]):
                return
            left.remove(best := max(left, key=lambda trial: trial.speedup))
            self.confirm(best.setting, held_out)
            if (lost := self.trials[-1].kl) > self.options.max_kl:
                allowed = best.kl * self.options.max_kl / lost

    def result(self, held_out: Sequence[measuring.Sample]) -> TuneResult:
        result = TuneResult(max_kl=self.options.max_kl, trials=self.trials)
        if figures := self.confirmed:
            result.setting, result.speedup = self.trials[-1].setting, self.trials[-1].speedup
            result.kl, result.kl_interval, result.top1 = figures.kl, figures.kl_interval, figures.top1
            result.tokens = figures.tokens
            result.layers = measuring.tally_of(self.engine, held_out, self.shortcuts(result.setting)).work()
        return result


def _trial(technique: str, setting: LossyConfig, figures: Figures, speedup: float) -> Trial:
    note(f"{setting.describe()}: KL {figures.kl:.4f}, {speedup:.2f}x")
    return Trial(technique=technique, setting=setting, kl=figures.kl, top1=figures.top1, speedup=speedup)
