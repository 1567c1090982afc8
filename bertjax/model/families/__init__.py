"""Kinds of encoder, one file each."""
