"""Runs on disk, and models in other libraries' formats."""
