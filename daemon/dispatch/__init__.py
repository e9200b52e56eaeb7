"""Commands into engine requests, and their outcomes into `done` events."""
