"""SciFact. A query's negatives are the other documents that TF-IDF ranks highest for it."""

import gzip

import sentence_transformers as st
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import ndcg_score

import pintune as pt
from tasks.base import Task, column, lines

HELD_OUT, CANDIDATES = 60, 12


class CrossEncoder(Task):
    model, measure, flags, room = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "nDCG@10",
        ["--truncate"],
        0.5,
    )

    def split(self, draw, folder):
        old, unseen = self.triples(draw)
        return *self.sorted_out(old, 20, 200), unseen

    def triples(self, draw):
        folder = self.data / "scifact"
        corpus = lines(gzip.open(folder / "corpus.jsonl.gz"))  # noqa: SIM115
        texts = {row["id"]: f"{row['title']} {row['text']}" for row in corpus}
        words, ids = TfidfVectorizer(sublinear_tf=True), [*texts]
        index, parts = words.fit_transform(texts.values()), []
        for name, most, negatives in [("train", 809, 1), ("test", HELD_OUT, CANDIDATES - 1)]:
            parts.append([])
            for query in draw.sample(lines((folder / f"queries_{name}.jsonl").open()), most):
                order = (-index @ words.transform([query["query"]]).T).toarray()[:, 0].argsort()
                others = [ids[i] for i in order[:30] if ids[i] not in query["relevant"]]
                row = {"query": query["query"], "positive": texts[query["relevant"][0]]}
                parts[-1] += [row | {"negative": texts[key]} for key in others[:negatives]]
        return parts

    def load(self, name):
        return st.CrossEncoder(name, device="cpu"), None

    def save(self, model, processor, folder):
        model.save(str(folder), create_model_card=False)

    def serve(self, name, rows):
        keys = "positive", "negative"
        pairs = [*dict.fromkeys((row["query"], row[key]) for row in rows for key in keys)]
        scores = dict(zip(pairs, self.scores(self.load(name)[0], pairs), strict=True))
        return [[scores[row["query"], row[key]] for key in keys] for row in rows]

    def scores(self, model, pairs):
        return model.predict(pairs, batch_size=4).tolist()

    def holds(self, row, said):
        return said[0] > said[1]

    def score(self, rows, said):
        each = torch.tensor(said).view(-1, CANDIDATES - 1, 2)
        scores = torch.cat([each[:, :1, 0], each[..., 1]], 1)
        return 100 * ndcg_score(torch.eye(CANDIDATES)[[0] * len(scores)], scores, k=10)

    def pin_set(self, model, processor, rows):
        return pt.Rankings(model, *column(rows, "query", "positive", "negative"), truncate=True)

    def own(self, outputs, pins, row):
        return pins._scores(outputs[None], pins.y[row, None])[0], None

    def loss(self, scores, _):
        return torch.nn.functional.softplus(scores[1] - scores[0])


class Embedder(CrossEncoder):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    settings = ((), ("--query-only",))

    def load(self, name):
        return st.SentenceTransformer(name, device="cpu"), None

    def scores(self, model, pairs):
        queries, documents = zip(*pairs, strict=True)
        vectors = model.encode_query(queries), model.encode_document(documents, batch_size=4)
        return model.similarity_pairwise(*vectors).tolist()
