"""The class names that are verdicts: those of normal parts, and those of anomalous ones."""

import re

_NORMAL_WORD = (
    r"good|normal|ok|okay|pass(?:ed)?|sound|healthy|nominal|intact|accept(?:ed|able)?|conforming"
)
_ANOMALOUS_WORD = (
    r"abnormal|anomal(?:y|ies|ous)|ng|nok|nio|ko|bad|defect(?:s|ive)?|flaw(?:s|ed)?"
    r"|fail(?:s|ed|ures?)?|fault[sy]?|reject(?:s|ed)?|damaged?|unhealthy"
)
_NEGATION = r"(?:no|non|not|without) ?"
_NORMAL_NAME = re.compile(
    rf"\b(?:{_NEGATION}(?:{_ANOMALOUS_WORD})|(?:{_ANOMALOUS_WORD}) ?(?:free|less)"
    rf"|undamaged|{_NORMAL_WORD})\b"
)
_NEGATED_NORMAL_NAME = re.compile(rf"\b{_NEGATION}(?:{_NORMAL_WORD})\b")
_ANOMALOUS_NAME = re.compile(rf"\b(?:{_ANOMALOUS_WORD})\b")
# `good_parts` is a verdict, but `mountain pass` and `normal vector` are not.
_GENERIC_WORD = re.compile(
    r"\b(?:parts?|samples?|items?|pieces?|products?|images?|photos?|class|train|val|test)\b"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")  # also splits camelCase


def is_normal_name(name: str) -> bool:
    """Test whether a class name is a verdict for normal parts.

    Args:
        name: Class or directory name. Case, digits and separators are ignored.

    Returns:
        True for names such as `good`, `OK`, `normal_parts` and `defect-free`.
    """
    words = _GENERIC_WORD.sub("", _separate_words(name))
    return _NORMAL_NAME.fullmatch(" ".join(words.split())) is not None


def is_anomalous_name(name: str) -> bool:
    """Test whether a class name contains a verdict for anomalous parts.

    Args:
        name: Class or directory name. Case, digits and separators are ignored.

    Returns:
        True for names such as `NG`, `flawed`, `not good` and `structural_anomalies`.
    """
    words = _separate_words(name)
    return bool(
        _NEGATED_NORMAL_NAME.search(words) or _ANOMALOUS_NAME.search(_NORMAL_NAME.sub("", words))
    )


def _separate_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()
