"""The commands `play`, which runs a playbook's setup steps on nodes, and `exec`, which runs one command."""
