"""From a source's lines to its documents and sentences."""
