"""English text to measure accuracy on: chapters of the Python Language Reference.

They come with the interpreter, copyright the Python Software Foundation, under the PSF licence.
"""

from pydoc_data.topics import topics

CHAPTERS = ["objects", "execmodel", "types"]


def english_text() -> str:
    """The chapters' paragraphs of prose, unwrapped, without headings, tables or code."""
    paragraphs = (paragraph for chapter in CHAPTERS for paragraph in topics[chapter].split("\n\n"))
    prose = (paragraph for paragraph in paragraphs if paragraph[:1].isalpha() and paragraph.endswith("."))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in prose)
