"""The wire protocol: commands, events, their parsing and their JSON Schema. Clients import it: keep it light."""
