"""The node's operating system: processes, limits, network, commands, containers and the runtime's Python."""
