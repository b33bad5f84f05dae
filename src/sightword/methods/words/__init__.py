"""The `words` method: a bag of visual words, after He and Wang, and Winn, Criminisi and Minka."""

from typing import TYPE_CHECKING

from sightword.methods.settings import Setting

if TYPE_CHECKING:
    from sightword.methods.interface import MethodClasses

SUMMARY = "A learned dictionary of colour and texture: the fastest, for materials. No download."
SETTINGS = (
    Setting("initial_words", 1200, "Words that k-means finds.", int, minimum=2, maximum=5000),
    Setting("words", "auto", "Words left after merging.", int, ("auto",), minimum=2, maximum=5000),
    Setting(
        "classifier",
        "kernel",
        "How histograms are classified.",
        choices=("kernel", "logistic", "knn", "gaussian"),
    ),
    Setting("k", 1, "Neighbours that vote, for knn.", int, minimum=1, maximum=10000),
    Setting(
        "penalty", 1e-5, "Weight decay, for kernel and logistic.", float, minimum=1e-8, maximum=1000
    ),
)


def load_classes() -> MethodClasses:
    """Import the method's numerical code, and return its classes."""
    from sightword.methods.words.method import WordsClassifier, WordsDiagnostics, WordsEncoder

    return WordsEncoder, WordsClassifier, WordsDiagnostics
