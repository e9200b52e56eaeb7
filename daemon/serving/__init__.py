"""The `serve` process: its pipes and socket, its clients, and its life from start-up to exit."""
