"""Experiments: studies of several runs, their statistics and their reports."""
