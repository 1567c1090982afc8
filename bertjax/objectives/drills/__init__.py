"""Losses that exist only in training. They teach what tasks need and masked words do not: comparing texts."""
