"""The last step of `shrink --to gguf --effort best`: the text that the file is distilled on, and the run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from trimtab.commands.shrink.job import Job
from trimtab.compress.distill import distill, fits_memory
from trimtab.data.calibration import training_rows
from trimtab.data.rows import Row, RowMaker, total_length
from trimtab.data.splits import Splits
from trimtab.errors import InputError
from trimtab.evaluate.answers import UNANSWERED, answering_maker
from trimtab.evaluate.training import Training
from trimtab.formats.gguf.convert.conversion import Conversion
from trimtab.pipeline.predictors import open_gguf_predictor
from trimtab.system.terminal import note
from trimtab.training.teacher import student_vocabulary

OWN_ANSWERS = 1 / 8  # of the tokens, at the least. They also fill what the data cannot


class Distillation:
    def __init__(self, job: Job, splits: Splits, tokens: int) -> None:
        """Choose the records now, since the file's header lists them."""
        self._job = job
        self._tokens = tokens
        self.rows = training_rows(splits, self._maker(UNANSWERED), int(tokens * (1 - OWN_ANSWERS)), job.seen)
        used = {row.record for row in self.rows.each()}
        self._answered = [one for one in splits.train if one.key in used and one.reference is not None]

    def run(self, export: Conversion, file: Path) -> tuple[Path, Training | None]:
        """Return the better of the file and its distilled copy."""
        model = self._job.model
        if not fits_memory(model.layerwise, export, file, self.rows):
            return file, None
        rows = self.rows._replace(train=[*self.rows.train, *self._own_answers()])
        run = partial(open_gguf_predictor, original=model)
        vocabulary = student_vocabulary(self._job.original, run(file))
        return distill(model.layerwise, export, file, rows, vocabulary, self._tokens, run)

    def _maker(self, why: str) -> RowMaker:
        original = self._job.original
        options = self._job.options
        maker = answering_maker(original, options.sequence_length, options.max_tokens, why=why)
        return replace(maker.within(original.context), for_training=True)

    def _own_answers(self) -> list[Row]:
        """Return rows in which the original answers the prompts that the data has answers to."""
        prompts = [replace(one, content=one.prompt) for one in self._answered]
        why = "The original answers some of the prompts too, as more text to distil on."
        try:
            return self._maker(why).take(prompts, self._tokens - total_length(self.rows.train))
        except InputError as error:
            note(f"The original's own answers are left out. {error}")
            return []
