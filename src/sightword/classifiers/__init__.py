"""Classifiers on NumPy arrays. A fitted classifier, its *head*, is a dict of arrays.

Inference (`scoring`, `lle`, `mlp`) imports neither SciPy nor scikit-learn. The scikit-learn
estimators are in `estimators` and `word_merging`.
"""
