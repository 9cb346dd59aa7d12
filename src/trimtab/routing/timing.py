"""Times a route beside its large model. Answers are generated afresh and one at a time, as `chat` generates them."""

import math
import time
from collections.abc import Sequence

from pydantic import BaseModel

from trimtab.engine.confidence import ConfidenceRule
from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.model import Engine
from trimtab.engine.request import GenerationRequest
from trimtab.engine.scheduler import Scheduler
from trimtab.engine.speculative import Drafter, PromptLookup
from trimtab.evaluate.predictor import Prompt
from trimtab.routing.outcomes import AnswerOutcome
from trimtab.system.progress import progress
from trimtab.text.gguf_tokenizer import GgufTokenizer

TIMED_PROBLEMS = 6  # of those that are kept, and as many of those that are sent on


class RouteTiming(BaseModel):
    problems: int
    threads: int
    seconds: float  # for an answer through the route, with the small model's wasted tokens and without loading
    seconds_large: float  # for one of the large model alone


def time_route(
    small: GgufModel, large: GgufModel, rule: ConfidenceRule, outcomes: Sequence[AnswerOutcome], threads: int
) -> RouteTiming:
    """Time a few problems that are kept and a few that are sent on, and weigh each kind by its share of all.

    The models take turns, so that a machine whose speed drifts treats both alike.
    """
    weighted: list[tuple[AnswerOutcome, float]] = []
    for is_sent_on in (False, True):
        alike = [outcome for outcome in outcomes if outcome.is_sent_on(rule) == is_sent_on]
        timed = alike[:TIMED_PROBLEMS]
        weighted += [(outcome, len(alike) / len(outcomes) / len(timed)) for outcome in timed]
    first = _scheduler(small, [outcome.small_prompt for outcome, _ in weighted], threads)
    second = _scheduler(large, [outcome.large_prompt for outcome, _ in weighted], threads)
    timing = RouteTiming(problems=len(weighted), threads=threads, seconds=0, seconds_large=0)
    for outcome, weight in progress(weighted, "Timing"):
        trying = 0 if rule.threshold == math.inf else _seconds(first, outcome.small_prompt, rule)
        alone = _seconds(second, outcome.large_prompt, None)
        timing.seconds += weight * (trying + alone * outcome.is_sent_on(rule))
        timing.seconds_large += weight * alone
    return timing


def _scheduler(model: GgufModel, prompts: Sequence[Prompt], threads: int) -> Scheduler:
    context = max(len(prompt.ids) + prompt.max_tokens for prompt in prompts)
    decoder = Decoder(Engine(model, threads, context), drafter=Drafter(PromptLookup()))
    return Scheduler(decoder, GgufTokenizer(model.file))


def _seconds(scheduler: Scheduler, prompt: Prompt, rule: ConfidenceRule | None) -> float:
    started = time.perf_counter()
    request = GenerationRequest(prompt_ids=list(prompt.ids), max_tokens=prompt.max_tokens)
    scheduler.stream(scheduler.new_sequence(request, rule=rule), lambda text: None)
    return time.perf_counter() - started
