"""Where sentences end."""


def split_sentences(passage: str) -> list[str]:
    # Imported here so that training on a prepared corpus does not need it.
    from sentencex import segment

    # The English rules know the full stops of other scripts too.
    sentences: list[str] = segment("en", passage)
    if "」" not in passage:
        return sentences
    # In 「行くよ。」と彼は言った。 the sentence goes on after the quotation.
    for number in reversed(range(1, len(sentences))):
        if sentences[number].startswith(("と", "って", "など")) and sentences[number - 1].endswith("」"):
            sentences[number - 1] += sentences.pop(number)
    return sentences
