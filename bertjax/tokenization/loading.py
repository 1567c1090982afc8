"""Reading a tokenizer from the files that transformers, or Google's BERT, has written."""

import json
import unicodedata
from dataclasses import replace
from typing import Any

from etils.epath import Path

from bertjax.errors import UsageError, require
from bertjax.system.files import PathLike, as_path, read_json, read_settings
from bertjax.system.hub import model_folder
from bertjax.tokenization.mecab import is_japanese, mecab_of
from bertjax.tokenization.pipeline import Json, Pipeline, kind_of, tokens_of
from bertjax.tokenization.pipeline_parts import (
    ROBERTA_CLASSES,
    as_roberta,
    bert_template,
    from_merges,
    pipeline_tokenizer,
    specials_among,
)
from bertjax.tokenization.tokenizer import (
    CONTINUATION,
    MAX_WORD_CHARACTERS,
    WORD_CUTTER,
    AddedToken,
    Specials,
    Tokenizer,
)

_JSON_FILES = "tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"
FILES = "vocab.txt", "vocab.json", "merges.txt", "config.json", *_JSON_FILES
_BERT_CLASSES = "BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"
_GENERIC_CLASSES = "PreTrainedTokenizer", "TokenizersBackend"
"""These follow tokenizer.json. BERT's take only its tokens, and their rules from tokenizer_config.json."""
_USUAL_CLASSES = {
    "distilbert": "DistilBertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "camembert": "CamembertTokenizer",
    "modernbert": "PreTrainedTokenizer",
}
"""By a model's type, where its files name no class."""
_RULES = "do_lower_case", "strip_accents", "tokenize_chinese_chars"


def read_tokenizer(source: PathLike) -> Tokenizer:
    path = as_path(source)
    if path.exists() and not path.is_dir():
        require(
            path.suffix in (".txt", ".json"),
            f"{path} is neither a vocab.txt nor a tokenizer.json file. Give the model's folder.",
        )
        if path.name in FILES:
            source = path.parent
        elif path.suffix == ".json":
            return _from_pipeline(path, read_json(path), {}, {}, has_model=False)
        else:
            return _assemble(path, _read_vocabulary(path), {}, {}, {})
    folder = model_folder(source, FILES)
    pipeline, settings, added, special = (read_settings(folder / name) for name in _JSON_FILES)
    if "added_tokens_decoder" not in settings:  # Which took that file's place.
        settings |= special
    require(
        settings.get("truncation_side", "right") == "right",
        f"the tokenizer of {source} has truncation_side left, and bertjax cuts a text's end.",
    )
    model = read_settings(folder / "config.json")
    if not settings.get("tokenizer_class") and not is_japanese(settings):
        settings["tokenizer_class"] = model.get("tokenizer_class") or _USUAL_CLASSES.get(
            str(model.get("model_type"))
        )
    if not pipeline and all((folder / name).exists() for name in ("vocab.json", "merges.txt")):
        settings["tokenizer_class"] = settings.get("tokenizer_class") or "RobertaTokenizer"
        pipeline = from_merges(folder) if _class_of(settings) == "RobertaTokenizer" else {}

    if is_japanese(settings):
        tokenizer = _wordpiece(source, folder, {}, settings, added, _japanese_rules(source, settings))
    elif (rules := _rules(source, pipeline, settings)) is not None:
        tokenizer = _wordpiece(source, folder, pipeline, settings, added, rules)
    else:
        tokenizer = _from_pipeline(source, pipeline, settings, added, has_model=bool(model))
    return replace(
        tokenizer,
        split_specials=bool(settings.get("split_special_tokens")),
        type_ids=_gives_type_ids(settings),
    )


def _wordpiece(
    source: PathLike, folder: Path, pipeline: Json, settings: Json, added: Json, rules: Json
) -> Tokenizer:
    if pipeline and _class_of(settings) in _GENERIC_CLASSES:
        settings = {name: value for name, value in settings.items() if name not in _RULES}
    if pipeline:
        vocabulary = _vocabulary_in(source, pipeline)
    else:
        require((folder / "vocab.txt").exists(), f"{source} has no vocab.txt or tokenizer.json.")
        vocabulary = _read_vocabulary(folder / "vocab.txt")
    extra = _added_tokens(vocabulary, added, settings, pipeline)
    return replace(_assemble(source, vocabulary, extra, settings, _normalizers(pipeline)[-1]), **rules)


def _from_pipeline(
    source: PathLike, pipeline: Json, settings: Json, added: Json, has_model: bool
) -> Tokenizer:
    vocabulary, its_class = _vocabulary_in(source, pipeline), _class_of(settings)
    require(
        its_class in (*_GENERIC_CLASSES, *ROBERTA_CLASSES) or not has_model,
        f"{source} has the class {its_class}, whose rules may not be those of its tokenizer.json. If they "
        "are, set tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json.",
    )
    extra = _added_tokens(vocabulary, added, settings, pipeline)
    by_id = vocabulary | {number: token["content"] for number, token in extra.items()}
    require(max(by_id) == len(by_id) - 1, f"the ids of the tokens of {source} have gaps.")
    tokens = tuple(by_id[number] for number in range(len(by_id)))
    specials = specials_among(source, tokens, _named_specials(settings))
    if its_class in ROBERTA_CLASSES:
        pipeline = pipeline | as_roberta(its_class, specials, tokens, settings.get("add_prefix_space"))
    # transformers would run a model without the tokens that its tokenizer does not add.
    if not has_model and not Pipeline(pipeline).frame.size(pair=True):
        pipeline = pipeline | {"post_processor": bert_template(specials, tokens)}
    return pipeline_tokenizer(source, pipeline, tokens, extra, specials)


def _vocabulary_in(source: PathLike, pipeline: Json) -> dict[int, str]:
    model = pipeline.get("model")
    require(isinstance(model, dict) and model.get("vocab"), f"{source} has an empty or damaged vocabulary.")
    return tokens_of(pipeline["model"])


def _named_specials(settings: Json) -> dict[str, str]:
    named = {role: settings.get(f"{role}_token") for role in Specials._fields}
    return {role: _content(token) for role, token in named.items() if token}


def _read_vocabulary(path: Path) -> dict[int, str]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.") from None
    # Not splitlines: some vocabularies hold U+2028 as a token.
    return dict(enumerate(text.replace("\r\n", "\n").rstrip("\n").split("\n")))


def _class_of(settings: Json) -> str:
    return (settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")


def _gives_type_ids(settings: Json) -> bool:
    if "model_input_names" in settings:
        return "token_type_ids" in settings["model_input_names"]
    return _class_of(settings) not in ("DistilBertTokenizer", *_GENERIC_CLASSES, *ROBERTA_CLASSES)


def _normalizers(pipeline: Json) -> list[Json]:
    normalizer = pipeline.get("normalizer") or {}
    return normalizer.get("normalizers") or [normalizer]


def _japanese_rules(source: PathLike, settings: Json) -> Json:
    mecab, lowercase = mecab_of(source, settings), bool(settings.get("do_lower_case"))
    basic = {"strip_accents": lowercase and not mecab, "compose": not mecab}
    return {"mecab": mecab, "lowercase": lowercase, "split_cjk": False} | basic


def _rules(source: PathLike, pipeline: Json, settings: Json) -> Json | None:
    """Where a WordPiece tokenizer differs from BERT's in a way that `Tokenizer` has. None for any other."""
    if not pipeline:
        require(
            _class_of(settings) in _BERT_CLASSES,
            f"{source} has a {_class_of(settings)} but no tokenizer.json. Load it in transformers, "
            "and call its save_pretrained, which writes one.",
        )
        return {}
    model, splitter = pipeline.get("model") or {}, pipeline.get("pre_tokenizer") or {}
    normalizers = [normalizer.get("type") for normalizer in _normalizers(pipeline)]
    cuts = splitter == json.loads(WORD_CUTTER.__getstate__())
    if not (
        kind_of(model) == "WordPiece"
        and normalizers in (["BertNormalizer"], ["NFC", "BertNormalizer"])
        and (splitter.get("type") == "BertPreTokenizer" or cuts)
    ):
        return None
    if _class_of(settings) in _GENERIC_CLASSES:
        found = model | _normalizers(pipeline)[-1] | {"pair": _pair_template(pipeline)}
        usual = {
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": MAX_WORD_CHARACTERS,
            "clean_text": True,
            "pair": "*0 A0 *0 B1 *1",
        }
        if any(found.get(name, value) != value for name, value in usual.items()):
            return None
    return {"cut_long_words": cuts} | ({"compose": True} if "NFC" in normalizers else {})


def _pair_template(pipeline: Json) -> str:
    """Each part of a framed pair with its segment. A star is a special token."""
    framer = pipeline.get("post_processor") or {}
    if framer.get("type") == "BertProcessing":
        return "*0 A0 *0 B1 *1"
    parts = [part for piece in framer.get("pair", ()) for part in piece.items()]
    return " ".join(f"{part['id'] if kind == 'Sequence' else '*'}{part['type_id']}" for kind, part in parts)


def _content(token: str | Json) -> str:
    return token["content"] if isinstance(token, dict) else token


def _added_tokens(vocabulary: dict[int, str], added: Json, settings: Json, pipeline: Json) -> dict[int, Json]:
    """By id, from each of the places where some version of transformers keeps them."""
    tokens: dict[int, Json] = {number: {"content": token} for token, number in added.items()}
    named = [settings.get("bos_token"), settings.get("eos_token")]
    for name in "additional_special_tokens", "extra_special_tokens":
        listed = settings.get(name) or []
        named += listed.values() if isinstance(listed, dict) else listed
    special = set(map(_content, filter(None, named)))
    for number, token in (vocabulary | {number: token for token, number in added.items()}).items():
        if token in special:
            tokens[number] = {"content": token, "special": True, "normalized": False}
    tokens |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    return tokens | {token["id"]: token for token in pipeline.get("added_tokens", [])}


def _assemble(
    source: PathLike, vocabulary: dict[int, str], extra: dict[int, Json], settings: Json, normalizer: Json
) -> Tokenizer:
    specials = Specials(**_named_specials(settings))
    added = tuple(
        AddedToken(**{name: token[name] for name in AddedToken._fields if name in token})
        for _, token in sorted(extra.items())
        if token["content"] not in specials
    )
    by_id = vocabulary | {number: token["content"] for number, token in extra.items()}
    # A repeated line in vocab.txt leaves an id that no text reaches.
    last = {token: number for number, token in sorted(by_id.items())}
    require(max(by_id, default=0) < 2 * len(by_id), f"{source} has an empty or damaged vocabulary.")
    tokens = tuple(
        by_id[n] if last.get(by_id.get(n, "")) == n else f"[gap{n}]" for n in range(max(by_id) + 1)
    )
    missing = [special for special in specials if special not in last]
    require(not missing, f"{source} is not a BERT vocabulary: it lacks {', '.join(missing)}.")

    lowercase = settings.get("do_lower_case", normalizer.get("lowercase"))
    strip_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    split_cjk: Any = settings.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True))
    compose = False
    if lowercase is None:
        # A bare vocab.txt does not say how it was made, but text that was stripped left no such tokens.
        words = [token.removeprefix(CONTINUATION) for token in tokens]
        lowercase = not any(word.isascii() and word.isalpha() and not word.islower() for word in words)
        strip_accents = lowercase and not any(map(_has_marks, words))
        compose = lowercase and not strip_accents  # As `prepare` trains one.
    return Tokenizer(
        tokens,
        lowercase=lowercase,
        strip_accents=lowercase if strip_accents is None else strip_accents,
        split_cjk=split_cjk,
        specials=specials,
        added=added,
        compose=compose,
    )


def _has_marks(token: str) -> bool:
    """Would stripping accents change it? That also takes Hangul syllables apart."""
    return not unicodedata.is_normalized("NFD", token) or "Mn" in map(unicodedata.category, token)
