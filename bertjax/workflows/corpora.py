"""The corpus that a command was given, or one prepared from its raw text."""

import os

from etils.epath import Path

from bertjax.config.settings import PrepareSettings
from bertjax.data.corpus.prepared import Corpus, is_corpus
from bertjax.data.sources.finding import Sources, as_list, is_name
from bertjax.errors import UsageError, require
from bertjax.storage import runs
from bertjax.system import hosts
from bertjax.tokenization.tokenizer import Tokenizer
from bertjax.workflows.preparation import build_corpus


def open_corpus(
    data: Sources,
    folder: Path,
    model: object,
    tokenizer: Tokenizer | None,
    *,
    settings: PrepareSettings | None = None,
    all_held_out: bool = False,
    shared: bool = False,
) -> Corpus:
    """A corpus in the vocabulary of `model`, if there is one. Anything else is prepared in `folder`.

    With `shared`, all hosts call it, and the first prepares for all.
    """
    names = as_list(data)

    def prepare_if_raw() -> str | None:
        if len(names) == 1 and is_name(names[0]) and is_corpus(names[0]):
            return None
        prepared = any(is_name(name) and is_corpus(name) for name in names)
        require(not (all_held_out and prepared), "a corpus is scored alone. Join several with prepare.")
        train, held = ([], names) if all_held_out else (names, [])
        reading = settings or PrepareSettings()
        return os.fspath(build_corpus(train, held, folder / runs.CORPUS, tokenizer, reading, folder))

    if shared:
        prepared = hosts.on_first(prepare_if_raw)
        corpus = hosts.together(lambda: Corpus(prepared or names[0]))
    else:
        corpus = Corpus(prepare_if_raw() or names[0])
    if tokenizer and tokenizer != corpus.tokenizer:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"
        raise UsageError(
            f"{corpus.path} was tokenized with another vocabulary ({len(corpus.tokenizer):,} tokens) than "
            f"the model's ({len(tokenizer):,}). Prepare it again with --tokenizer {name}, or move the "
            "model to its vocabulary: pretrain with --init and --new-vocabulary."
        )
    return corpus
