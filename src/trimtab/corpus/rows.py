"""Records to rows of token ids."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from trimtab.corpus.files import passages
from trimtab.corpus.records import Record
from trimtab.errors import InputError
from trimtab.text.tokenizer import Tokenizer

LONGEST_ROW = 2048


@dataclass(frozen=True)
class Row:
    ids: tuple[int, ...]
    scored: tuple[bool, ...]  # for each token, whether predicting it counts; never true of the first
    domain: str = ""
    record: str = ""  # the key of the record that it came from

    def size(self, scored_only: bool) -> int:
        return sum(self.scored) if scored_only else len(self.ids)

    def head(self, length: int) -> "Row":
        return replace(self, ids=self.ids[:length], scored=self.scored[:length])

    @property
    def predicting(self) -> tuple[bool, ...]:
        """For each position, whether the token after it is scored."""
        return (*self.scored[1:], False)


@dataclass(frozen=True)
class RowMaker:
    tokenizer: Tokenizer
    context: int  # the most tokens that the model takes

    def take(self, records: Iterable[Record], budget: int, *, scored_only: bool = False) -> list[Row]:
        """Rows of at most `budget` tokens in all, shared evenly among domains while each lasts.

        With `scored_only`, only scored tokens count, and the last row is left whole.
        """
        by_domain = defaultdict(list)
        for record in records:
            by_domain[record.domain].append(record)
        supply = {domain: self._rows(members) for domain, members in by_domain.items()}
        spent = dict.fromkeys(supply, 0)
        rows = []
        while supply and (room := budget - sum(spent.values())) > 0:
            domain = min(supply, key=spent.__getitem__)
            if (row := next(supply[domain], None)) is None:
                del supply[domain]
                continue
            rows.append(row if scored_only else row.head(room))
            spent[domain] += row.size(scored_only)
        return rows

    def _rows(self, records: Iterable[Record]) -> Iterator[Row]:
        length = min(self.context, LONGEST_ROW)
        for record in records:
            for ids, scored in self._encode(record):
                for start in range(0, len(ids), length):
                    window = (False, *scored[start + 1 : start + length])
                    if any(window):
                        yield Row(tuple(ids[start : start + length]), window, record.domain, record.key)

    def _encode(self, record: Record) -> Iterator[tuple[list[int], list[bool]]]:
        if isinstance(record.content, str):
            for ids in map(self.tokenizer.encode, passages(record.content)):
                yield ids, [True] * len(ids)
            return
        try:
            yield self.tokenizer.encode_chat(record.content)
        except InputError as error:
            raise InputError(f"{record.origin}: {error}") from None


def count_tokens(rows: Iterable[Row]) -> int:
    return sum(len(row.ids) for row in rows)


def first_rows(rows: Sequence[Row], tokens: int, *, scored_only: bool = False) -> list[Row]:
    """The fewest leading rows that hold `tokens` tokens, or all of them."""
    before = accumulate((row.size(scored_only) for row in rows), initial=0)
    return [row for row, count in zip(rows, before, strict=False) if count < tokens]
