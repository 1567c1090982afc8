"""From a corpus to packed rows: pairs and masks."""
