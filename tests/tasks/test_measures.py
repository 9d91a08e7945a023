import random

import pytest
from sklearn.metrics import ndcg_score

from pintune._tasks import measures
from pintune._tasks.entities.tags import entities, entity_f1


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-A I-A O I-A I-B", [("A", 0, 2), ("A", 3, 4), ("B", 4, 5)]),
        ("B-A B-A I-A", [("A", 0, 1), ("A", 1, 3)]),
        ("S-A B-A E-A I-A", [("A", 0, 1), ("A", 1, 3), ("A", 3, 4)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_entities(tags, found):
    assert entities(tags.split()) == found


def test_entity_f1_counts_whole_entities_and_not_unsaid_words():
    wanted, said = [["B-A", "I-A", "B-B", None]], [["B-A", "O", "B-B", "B-A"]]
    assert entity_f1(wanted, said) == 50


def test_answer_f1_is_of_words_without_articles():
    found = measures.answer_f1([["y", "The Red Sea"], [""], ["x"]], ["red, wide sea coast", "", ""])
    assert found == pytest.approx((200 / 3 + 100) / 3)


def test_ndcg_is_scikit_learns():
    draw = random.Random(0)
    scores = [[draw.random() for _ in range(25)] for _ in range(9)]
    relevant = [[i <= row for i in range(25)] for row in range(9)]
    pairs = zip(scores, relevant, strict=True)
    found = measures.ndcg(dict(enumerate(zip(s, r, strict=True))) for s, r in pairs)
    assert found == pytest.approx(100 * ndcg_score(relevant, scores, k=10))


def test_word_errors_ignore_case_and_punctuation():
    assert measures.word_error_rate(["one two", "three four"], ["One, two!", "three"]) == 25
