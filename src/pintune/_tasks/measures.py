"""The usual measures of answers, rankings, translations and transcripts, in points."""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

DEPTH = 10  # Of nDCG.


def answer_f1(wanted: Sequence[Sequence[str]], said: Sequence[str]) -> float:
    """SQuAD's: of words, without case, punctuation or English articles, for the best answer."""

    def words(text: str) -> Counter[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    def overlap(a: Counter[str], b: Counter[str]) -> float:
        return 200 * (a & b).total() / (a + b).total() if a or b else 100

    pairs = zip(wanted, map(words, said), strict=True)
    return fmean(max(overlap(words(text), own) for text in right) for right, own in pairs)


def ndcg(queries: Iterable[Mapping[str, tuple[float, bool]]]) -> float:
    """Each query has its documents' scores, and whether they are relevant. A tie counts against."""

    def gain(relevant: Iterable[bool]) -> float:
        return sum(own / math.log2(rank + 2) for rank, own in enumerate([*relevant][:DEPTH]))

    ranked = [[own for _, own in sorted(q.values(), key=lambda d: (-d[0], d[1]))] for q in queries]
    return 100 * fmean(gain(own) / gain(sorted(own, reverse=True)) for own in ranked)


def bleu(wanted: Sequence[str], said: Sequence[str]) -> float:
    from sacrebleu import BLEU

    return BLEU(force=True).corpus_score(said, [wanted]).score


def chrf(wanted: Sequence[str], said: Sequence[str]) -> float:
    from sacrebleu import CHRF

    return CHRF().corpus_score(said, [wanted]).score


def spoken(text: str) -> str:
    """Without case or punctuation, which nobody hears."""
    kept = (c for c in text.casefold() if not unicodedata.category(c).startswith("P"))
    return " ".join("".join(kept).split())


def word_error_rate(wanted: Sequence[str], said: Sequence[str]) -> float:
    from jiwer import wer

    return 100 * wer([*map(spoken, wanted)], [*map(spoken, said)])
