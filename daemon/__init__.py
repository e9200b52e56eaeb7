"""The process: the wire protocol, the engine behind it, and the clients in front of it."""
