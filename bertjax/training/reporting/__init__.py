"""What a run shows and records as it goes."""
