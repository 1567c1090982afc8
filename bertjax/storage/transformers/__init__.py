"""Hugging Face model folders, in both directions, from one table of names."""
