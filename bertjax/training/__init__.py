"""The optimizer, the sharded step and the loop around it. Knows nothing of BERT."""
