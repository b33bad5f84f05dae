"""Class names that print alike, and therefore denote one class."""

import unicodedata
from collections.abc import Collection

# Cyrillic and Greek letters, dashes and quotes that have the glyph of an ASCII character.
_HOMOGLYPHS = str.maketrans(
    "АВЕКМНОРСТХІЈЅаеорсухіјѕΑΒΕΖΗΙΚΜΝΟΡΤΥΧο‐‒–−‘’ʼ“”",  # noqa: RUF001
    "ABEKMHOPCTXIJSaeopcyxijsABEZHIKMNOPTYXo----'''\"\"",
)
_VISIBLE_DECOMPOSITIONS = ("<super>", "<sub>", "<circle>", "<fraction>")  # m² is not m2


def compute_glyph_key(name: str) -> str:
    """Compute a key that is equal for names that print alike.

    Args:
        name: A class name.

    Returns:
        The name without invisible characters, and with one code point for each glyph.
    """
    characters = (
        character
        if unicodedata.decomposition(character).startswith(_VISIBLE_DECOMPOSITIONS)
        else unicodedata.normalize("NFKD", character)
        for character in unicodedata.normalize("NFD", name)
        if unicodedata.category(character) != "Cf"
        and not unicodedata.name(character, "").startswith("VARIATION SELECTOR")
    )
    return " ".join("".join(characters).translate(_HOMOGLYPHS).split())


def find_spelling_aliases(names: Collection[str], known_classes: Collection[str]) -> dict[str, str]:
    """Map each name that prints like another to the model's spelling, or else the plainest."""
    spellings: dict[str, str] = {}
    for name in (*known_classes, *sorted(names, key=lambda n: (len(n.encode()), n))):
        spellings.setdefault(compute_glyph_key(name), name)
    aliases = {
        name: spellings[compute_glyph_key(name)] for name in names if name not in known_classes
    }
    return {name: alias for name, alias in aliases.items() if alias != name}
