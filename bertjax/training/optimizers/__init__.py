"""AdamW, LAMB and Muon."""
