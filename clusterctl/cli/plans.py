"""The verbs that judge and translate jobs."""

import click

VERBS: list[click.Command] = []
