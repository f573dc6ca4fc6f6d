"""`duetto why`"""

from duetto.cli.job_arguments import JobArgument
from duetto.cli.output import JsonFlag, print_json, printable
from duetto.cli.queueing import forecast_text, progress_text
from duetto.client import Client

PANEL = "Queue"


def command(job_id: JobArgument, as_json: JsonFlag = False) -> None:
    """Say why a job waits, and when it is expected to start or end."""
    with Client() as client:
        answer, (number,) = client.why(job_id), client.resolve(job_id)
    if as_json:
        print_json({"id": number, **answer})
        return
    print(f"Job {job_id}: {printable(answer['message'])}")
    if answer["progress"] is not None:
        print(f"It has done {progress_text(answer['progress'])} of its work.")
    if answer["expected_end"] is not None:
        print(f"Expected to end at {forecast_text(answer['expected_end'])}.")
    elif answer["expected_start"] is not None:
        print(f"Expected to start at {forecast_text(answer['expected_start'])}.")
    elif answer["state"] == "pending":
        print("Its start cannot be foreseen yet.")
