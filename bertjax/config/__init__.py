"""What a user may say, what a run stores, and the defaults between them."""
