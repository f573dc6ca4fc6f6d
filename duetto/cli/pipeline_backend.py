"""The pipeline behind the endpoint of `duetto pipeline serve`. This runs inside the endpoint's job."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from duetto.cli.pipeline_output import switch_data
from duetto.client import Client
from duetto.pipeline import Chain, Pipeline, Program, Result, program_of, read_chain
from duetto.platform.chains.signatures import Arrays
from duetto.policies.inference.model_programs import ModelProgram
from duetto.policies.inference.program_signatures import ProgramSignature, named_arrays


class PipelineBackend:
    """A model takes and returns named arrays itself. Any other program's items and results are converted."""

    def __init__(self, name: str, chain: Chain, program: Program, pipeline: Pipeline) -> None:
        self._chain, self._pipeline = chain, pipeline
        self._served = program.model if isinstance(program, ModelProgram) else ProgramSignature(program)
        self.signatures = {name: self._served.signature}

    def example(self, name: str) -> Arrays:
        return self._served.example

    def submit(self, name: str, arrays: Arrays) -> Future[Arrays]:
        answer: Future[Arrays] = Future()
        answer.set_running_or_notify_cancel()  # An item cannot be taken back from the stages.

        def finish(done: Future[Result]) -> None:
            try:
                if (result := done.result()).error:
                    raise result.error
                answer.set_result(named_arrays(result.value, "output"))
            except Exception as error:
                answer.set_exception(error)

        item = self._served.item(arrays) if isinstance(self._served, ProgramSignature) else arrays
        self._pipeline.submit(item).add_done_callback(finish)
        return answer

    def plan(self) -> dict[str, Any]:
        switches = self._pipeline.switches
        return {"plans": len(switches), **switch_data(self._chain, switches[-1])} if switches else {"plans": 0}


@contextmanager
def open_backend(
    client: Client, *, chain_file: str, name: str, allow_pickle: bool, settings: dict[str, Any]
) -> Iterator[PipelineBackend]:
    chain = read_chain(chain_file)
    program = program_of(chain, allow_pickle=allow_pickle)
    pipeline = Pipeline(program, chain, client=client, **settings)
    backend = PipelineBackend(name, chain, program, pipeline)
    with pipeline:
        yield backend
