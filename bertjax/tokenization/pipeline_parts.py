"""Putting together a tokenizer that is not BERT's WordPiece, from the parts of a tokenizer.json."""

from collections.abc import Mapping, Sequence

from etils.epath import Path

from bertjax.errors import require
from bertjax.system.files import read_json
from bertjax.tokenization.pipeline import Json, Pipeline
from bertjax.tokenization.tokenizer import AddedToken, Specials, Tokenizer

ROBERTA_CLASSES = "RobertaTokenizer", "XLMRobertaTokenizer", "CamembertTokenizer"
"""These take a tokenizer.json's tokens, and cut words and frame texts in their own way."""
_ROBERTA_SPECIALS = Specials("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_ADDED_TOKEN: Json = {"id": 0, "lstrip": False, "rstrip": False} | AddedToken("")._asdict()


def from_merges(folder: Path) -> Json:
    """A description of byte-level BPE from vocab.json and merges.txt, which came before tokenizer.json."""
    lines = (folder / "merges.txt").read_bytes().decode(errors="replace").replace("\r\n", "\n").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    model = {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges}
    return {"version": "1.0", "model": model, "decoder": byte_level(add_prefix_space=False)}


def byte_level(*, add_prefix_space: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True}


def bert_template(specials: Specials, tokens: Sequence[str]) -> Json:
    marks = {"cls": specials.cls, "sep": specials.sep}
    return {"type": "BertProcessing"} | {role: [token, tokens.index(token)] for role, token in marks.items()}


def as_roberta(
    its_class: str, specials: Specials, tokens: Sequence[str], add_prefix_space: bool | None
) -> Json:
    """The parts that one of `ROBERTA_CLASSES` replaces."""
    of_bytes = its_class == "RobertaTokenizer"
    if of_bytes:
        words = byte_level(add_prefix_space=bool(add_prefix_space))
    else:
        scheme = "never" if add_prefix_space is False else "always"
        marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]}
    offsets = {"add_prefix_space": bool(add_prefix_space), "trim_offsets": of_bytes}
    template = bert_template(specials, tokens) | {"type": "RobertaProcessing"} | offsets
    return {"pre_tokenizer": words, "post_processor": template}


def specials_among(source: object, tokens: Sequence[str], named: Mapping[str, str]) -> Specials:
    """Those that are `named`, and else the usual ones. A tokenizer of bytes may have no unknown token."""
    found = {}
    for role, *usual in zip(Specials._fields, _ROBERTA_SPECIALS, Specials(), strict=True):
        spellings = [named[role]] if role in named else usual
        found[role] = next((token for token in spellings if token in tokens), "")
        require(
            found[role] or role == "unk",
            f"the tokenizer of {source} lacks {' or '.join(spellings)}. If its {role} token is spelt "
            f"otherwise, name it as {role}_token in tokenizer_config.json.",
        )
    return Specials(**found)


def pipeline_tokenizer(
    source: object, description: Json, tokens: tuple[str, ...], added: Mapping[int, Json], specials: Specials
) -> Tokenizer:
    """`added` are the tokens that stay whole, by id."""
    whole = dict(added)
    for token in filter(None, specials):
        number = tokens.index(token)
        whole[number] = {"content": token, "normalized": False} | whole.get(number, {}) | {"special": True}
    listed: list[Json] = [
        {name: (token | {"id": number}).get(name, usual) for name, usual in _ADDED_TOKEN.items()}
        for number, token in sorted(whole.items())
    ]
    description = description | {"added_tokens": listed, "truncation": None, "padding": None}
    if description["model"].get("dropout"):  # Which would give a text other ids each time.
        description["model"] = description["model"] | {"dropout": None}
    pipeline = Pipeline(description)
    require(pipeline.frame.opening, f"the tokenizer of {source} puts no token such as [CLS] before a text.")
    others = tuple(
        AddedToken(*(token[name] for name in AddedToken._fields))
        for token in listed
        if token["content"] not in specials
    )
    return Tokenizer(tokens, lowercase=False, specials=specials, added=others, pipeline=pipeline)
