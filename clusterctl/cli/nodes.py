"""The verbs that prepare nodes and run commands on them."""

import click

VERBS: list[click.Command] = []
