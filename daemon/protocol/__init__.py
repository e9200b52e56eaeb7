"""The wire protocol: commands, events, their parsing and their JSON Schema. Nothing here imports the engine."""
