"""How commands take jobs' ids."""

from typing import Annotated

import typer

JobArgument = Annotated[
    str, typer.Argument(metavar="ID", help="A job's id, or 20_3 for index 3 of array 20.", show_default=False)
]
JobsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="ID...", help="Ids of jobs or of whole arrays, or tasks as in 20_3 and 20_[1,4-6].", show_default=False
    ),
]
