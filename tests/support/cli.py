"""Runs the command line in this process."""

from typer.testing import CliRunner

from trimtab.cli.app import app


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_refused(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    *notes, error = result.stderr.splitlines()
    assert all(note.startswith("Calibrating on") for note in notes)
    assert message in error
