"""The pairs that a reranker is trained and scored on."""

from functools import partial

from bertjax.bert import Bert
from bertjax.config.settings import InferenceSettings
from bertjax.data.finetuning.examples import Example
from bertjax.errors import require
from bertjax.messages import counted, log
from bertjax.tasks.search.mining import Retriever, bm25, judged_pairs, unopposed
from bertjax.tokenization.tokenizer import Tokenizer

SCORED_NEGATIVES = 9
"""With a right passage, they make the ten that the scores look at."""


def pairs_to_rerank(
    examples: list[Example], embedder: Bert | None, tokenizer: Tokenizer, negatives: int = SCORED_NEGATIVES
) -> list[Example]:
    retriever: Retriever = partial(bm25, tokenizer)
    if embedder:
        require(not embedder.gives_one_value, "--embedder must give vectors, and that model is a reranker.")
        retriever = partial(embedder.similarities, settings=InferenceSettings())
    if queries := len(unopposed(examples)):
        way = "the embedder" if embedder else "BM25"
        log.info(f"Mining {counted(negatives, 'wrong passage')} for {queries:,} of the queries, with {way}.")
    return judged_pairs(examples, retriever, tokenizer, negatives)


def require_mining(embedder: Bert | None, *parts: list[Example]) -> None:
    require(
        not embedder or any(map(unopposed, parts)),
        "--embedder would do nothing here, since the data has its own wrong passages. Leave it out.",
    )
