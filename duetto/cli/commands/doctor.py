"""`duetto doctor`"""

import typer

from duetto.cli.output import JsonFlag, print_json, printable

PANEL = "Service"


def command(as_json: JsonFlag = False) -> None:
    """Look for the usual mistakes in this machine's set-up. Changes nothing; exits with 1 if it finds a problem."""
    from duetto.cli.doctor_checks import examine

    findings = examine()
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        for level, topic, message in findings:
            print(f"{level:8}{topic:13}{printable(message)}")
    raise typer.Exit(any(finding.level == "problem" for finding in findings))
