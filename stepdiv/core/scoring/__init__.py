"""Questions put to a model about text that exists: its logits, its states, its answer so far."""
