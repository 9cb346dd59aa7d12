"""Tunes one model: calibrates on the train split, searches on the validation split, and confirms on the test split."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from trimtab.data.splits import Splits
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy import LossyFlags, LossyThresholds, skippable_share
from trimtab.engine.lossy_config import LayerWork, LossyConfig, TuningTrial
from trimtab.engine.memory import memory_needed
from trimtab.engine.model import Engine, choose_context
from trimtab.engine.predictor import GgufPredictor
from trimtab.engine.tuned import KEY, Tuning, signature
from trimtab.engine.tuning import measuring, search
from trimtab.errors import InputError
from trimtab.evaluate.answers import answering_maker
from trimtab.evaluate.figures import Figures
from trimtab.formats.gguf.copy import copy_with_text
from trimtab.system.machine import free_memory
from trimtab.system.outputs import publish_file
from trimtab.system.terminal import note

# Shares of the tokens: scored, and timed. A sweep's trials only guide the choice of mixes, so they take fewer.
SWEEP_SHARES = (1 / 4, 1 / 32)
SHARES = (1, 1 / 8)
LEAST_TIMED = 4 * measuring.TURN


class Tuner:
    def __init__(
        self,
        model: GgufModel,
        splits: Splits,
        flags: LossyFlags,
        tokens: int,
        threads: int | None,
        context: int | None,
        longest: int | None,
    ) -> None:
        """Load and calibrate the model. Flags that turn a technique on name the only config that will be tried."""
        self._model = model
        self._flags = flags
        self._tokens = tokens
        given = flags.applied_to(LossyConfig(), model)
        self._given = None if given == LossyConfig() else given
        if not self._given and not search.sparsity_may_pay(model):
            note(
                f"Activation sparsity will not pay on this file, and is not tried: {skippable_share(model):.0%} of its "
                "layers' bytes are in types that can be skipped, which are Q4_0 to Q8_0 and Q4_K to Q6_K."
            )
        context = choose_context(model.hparams, context)
        maker = answering_maker(GgufPredictor(model), longest).within(context)
        train = measuring.samples_of(splits.train, maker, tokens)
        self._validation = measuring.samples_of(splits.validation + splits.train, maker, tokens)
        self._test = measuring.samples_of(splits.test, maker, tokens)
        if not (train and self._test):
            raise InputError("Too little text: give --data at least 5 different records, or 8 KB of text.")
        self._engine = Engine(model, threads, context, shortlists=True, sparse=True)
        self._dense = self._load_dense()
        self._most_skipped = 0 if flags.skip_layers == "off" else flags.most_skipped(model.hparams.depth)
        with_losses = self._given.needs_losses if self._given else self._most_skipped > 0
        self._calibration = measuring.calibrate(self._engine, train, with_losses)
        self.trials: list[TuningTrial] = []
        self.test_figures: Figures | None = None  # of the last trial

    def find_fastest(self, max_kl: float) -> TuningTrial | None:
        """Return the test split's trial of the fastest config that is within `max_kl` nats, if any gains."""
        if self._given:
            trial = self._confirm(self._given)
            return trial if search.is_worth_it(trial, max_kl) else None
        sweeps = [
            sweep
            for sweep in search.sweeps(self._model, self._most_skipped)
            if self._flags.applied_to(sweep.config(sweep.levels[0]), self._model) != LossyConfig()  # not turned off
        ]
        self.trials += search.search(sweeps, self._measure, max_kl)
        return search.confirm_fastest(self.trials, self._confirm, max_kl)

    def work(self, config: LossyConfig) -> list[LayerWork]:
        return measuring.tally_of(self._engine, self._test, self._thresholds(config)).work()

    def save(self, config: LossyConfig, max_kl: float, kl: float, gain: float, out: Path) -> Path:
        """Write a copy of the GGUF that holds the tuning."""
        file = self._model.file
        layers = self._calibration
        tuning = Tuning(tensors=signature(file), setting=config, calibration=layers, max_kl=max_kl, kl=kl, speedup=gain)
        return publish_file(lambda staged: copy_with_text(file, KEY, tuning.model_dump_json(), staged), out)

    def _load_dense(self) -> Engine:
        """Return the engine that an untuned file gets. Exact decoding is slower in the layout for sparsity."""
        sparse = self._engine
        if memory_needed(self._model, sparse.context, False, sparse.kv_cache) <= free_memory():
            return Engine(self._model, sparse.threads, sparse.context)
        note("The weights do not fit twice, so sparsity's gain may be overstated; compare `bench` with --exact.")
        return sparse

    def _thresholds(self, config: LossyConfig) -> LossyThresholds:
        return LossyThresholds(self._engine.hparams.depth, config, self._calibration)

    def _measure(self, named: Sequence[tuple[str, LossyConfig]]) -> list[TuningTrial]:
        shares = SHARES if named[0][0] == search.MIX else SWEEP_SHARES
        return [trial for trial, _ in self._try(named, self._validation, *shares)]

    def _confirm(self, config: LossyConfig) -> TuningTrial:
        note("Confirming on held-out text")
        [(trial, self.test_figures)] = self._try([("held out", config)], self._test, *SHARES)
        self.trials.append(trial)
        return trial

    def _try(
        self,
        named: Sequence[tuple[str, LossyConfig]],
        samples: Sequence[measuring.TuningSample],
        scored: float,
        timed: float,
    ) -> Iterator[tuple[TuningTrial, Figures]]:
        engine = self._engine
        candidates = [self._thresholds(config) for _, config in named]
        found = measuring.losses(engine, measuring.first_of(samples, math.ceil(scored * self._tokens)), candidates)
        for (technique, config), lossy, figures in zip(named, candidates, found, strict=True):
            tuned = engine if config.is_sparse or config.shortlist else self._dense
            speedup = measuring.speedup(self._dense, tuned, samples, lossy, max(LEAST_TIMED, int(timed * self._tokens)))
            note(f"{config.describe()}: KL {figures.kl:.4f}, {speedup:.2f}x")
            yield (
                TuningTrial(technique=technique, setting=config, kl=figures.kl, top1=figures.top1, speedup=speedup),
                figures,
            )
