"""Text for a terminal."""


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a store or a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
