"""What one decode does with logits: draws, drafts, constraints, stops and text."""
