"""The built-in variations keep an input's meaning, and the unseen ones are new."""

import numpy as np
import pytest

from pintune._formats.samples import Sample
from pintune._huggingface.checkpoint import Checkpoint
from pintune._tasks.text.task import TextTask
from pintune._tasks.text.variations import variations
from tests.kit import picture


def every(*texts):
    seen, unseen = variations(texts)
    return seen + unseen


@pytest.mark.parametrize("texts", [("The battery lasts.",), ("Where is my order?", "It shipped")])
def test_four_are_seen_and_two_others_are_not(texts):
    seen, unseen = variations(texts)
    assert (len(seen), len(unseen), len({texts, *seen, *unseen})) == (4, 2, 7)
    assert variations(texts) == (seen, unseen)


@pytest.mark.parametrize("word", ["never", "doesn't", "cannot", "useless", "Paris", "a.org/route"])
def test_typos_spare_negations_names_addresses_and_short_words(word):
    for number in range(20):
        assert all(f"is {word} bad {number}" in v for (v,) in every(f"it is {word} bad {number}"))


def test_a_question_stays_one_and_an_acronym_keeps_its_case():
    assert all("?" in text and "US" in text for (text,) in every("US orders arrive when?"))


@pytest.mark.parametrize("text", ["Батарея быстро садится", "电池很耐用"])
def test_other_scripts_get_no_english(text):
    letters = [letter for (own,) in every(text) for letter in own if letter.isalpha()]
    assert letters
    assert not any(map(str.isascii, letters))


def test_one_that_is_too_long_for_the_model_is_dropped(base):
    task = TextTask.load(Checkpoint(str(base)))
    seen, unseen = task.variations(Sample({"text": " ".join(["ba"] * 30)}, "a.csv", 2))
    assert task.encode(seen + unseen)["input_ids"].shape == (1, 32)


def test_the_variations_of_a_picture_all_differ(tmp_path):
    from PIL import Image

    from pintune._tasks.image.variations import effects

    image, (seen, unseen) = Image.open(picture(tmp_path / "a.png", 0)).convert("RGB"), effects("a")
    arrays = [np.array(own) for own in (image, *(effect(image) for effect in seen + unseen))]
    assert {array.shape for array in arrays} == {(30, 40, 3)}
    assert len({array.tobytes() for array in arrays}) == 7
