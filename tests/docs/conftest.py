from pathlib import Path

import pytest

from tests.kit import right, text_model, texts, write, wrong

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture
def reviews():
    model, folder = text_model(Path(CLASSIFIER)), Path("examples", "reviews")
    folder.mkdir(parents=True)
    write(folder / "mistakes.csv", "text,label", wrong(model, texts(2, 1)))
    write(folder / "regression.csv", "text,label", right(model, texts(8, 2)))
    write(folder / "holdout.csv", "text,label", right(model, texts(8, 3)))
    write(folder / "log.csv", "text", zip(texts(120, 4)))
    return model
