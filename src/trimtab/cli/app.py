"""The command line with every command, as the docs and the tests read it."""

from trimtab.cli.commands import make_app

app = make_app()
