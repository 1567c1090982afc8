"""Where sentences end."""

import re

# sentencex 1.0.32 fails on one of these between an initial and its full stop.
_WIDE_SPACE = re.compile("[\u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")


def split_sentences(passage: str) -> list[str]:
    # Imported here so that training on a prepared corpus does not need it.
    from sentencex import segment

    passage = passage if passage.isascii() else _WIDE_SPACE.sub(" ", passage)
    try:
        # The English rules know the full stops of other scripts too.
        sentences: list[str] = segment("en", passage)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported.
            raise
        return [passage]
    if "」" not in passage:
        return sentences
    # In 「行くよ。」と彼は言った。 the sentence goes on after the quotation.
    for number in reversed(range(1, len(sentences))):
        if sentences[number].startswith(("と", "って", "など")) and sentences[number - 1].endswith("」"):
            sentences[number - 1] += sentences.pop(number)
    return sentences


def sentences_after_spaces(passage: str) -> list[str]:
    """For tokenizers that put a space in the next word's token: each has one before it, and none after it.

    The first has one too, or it would run into the passage before. One that follows without a gap has none.
    """
    sentences, gap = [], True
    for sentence in split_sentences(passage):
        if words := sentence.strip():
            sentences.append(f" {words}" if gap or sentence[0].isspace() else words)
        gap = not words or sentence[-1].isspace()
    return sentences
