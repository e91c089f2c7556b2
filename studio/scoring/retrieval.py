"""Finds the passages that a question is about, by BM25 (Robertson and Zaragoza, 2009)."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from studio.events import Monitor
from studio.results.documents import Passage
from studio.scoring.terms import term_set, terms

K1 = 1.5
B = 0.75


class PassageIndex:
    def __init__(self, passages: Sequence[Passage], monitor: Monitor) -> None:
        self.passages = passages
        self._postings: dict[str, dict[int, int]] = defaultdict(dict)  # term, passage, count
        lengths = []
        for number, passage in enumerate(passages):
            if number % 500 == 0:
                monitor.progress("Indexing the documents", number, len(passages), "passages")
            counts = Counter(term.text for term in terms(passage.titled))
            lengths.append(counts.total())
            for term, count in counts.items():
                self._postings[term][number] = count
        self._norms = K1 * (1 - B + B * np.array(lengths) / max(np.mean(lengths), 1))

    def scores(self, question: str) -> np.ndarray:
        """Σ over the question's terms of ln(1 + (N - n + ½) / (n + ½)) · f (k₁ + 1) / (f + k₁ (1 - b + b L / L̄))."""
        total = np.zeros(len(self.passages))
        for term in sorted(term_set(question) & self._postings.keys()):
            holders = list(self._postings[term])
            counts = np.array(list(self._postings[term].values()))
            rarity = math.log(1 + (len(self.passages) - len(holders) + 0.5) / (len(holders) + 0.5))
            total[holders] += rarity * counts * (K1 + 1) / (counts + self._norms[holders])
        return total

    def search(self, question: str, count: int) -> list[Passage]:
        """The best first. One that shares no term with the question is never found."""
        scores = self.scores(question)
        return [
            self.passages[number] for number in np.argsort(-scores, kind="stable")[:count] if scores[number]
        ]
