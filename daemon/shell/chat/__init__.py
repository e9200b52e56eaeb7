"""`tokend chat`: a conversation, at a terminal or from a pipe."""
