"""The verbs that show runs."""

import click

VERBS: list[click.Command] = []
