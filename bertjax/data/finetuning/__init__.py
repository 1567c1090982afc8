"""From records to examples, windows and batches."""
