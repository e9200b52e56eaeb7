"""`tokend lsp`: a language server that is a client of the daemon."""
