"""Embedders and rerankers: models that find the passages for a query."""
