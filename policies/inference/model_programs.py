"""A model as the program of a pipeline. Its features are the sizes of its varying dimensions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from duetto.platform.chains.devices import CPU_CORE, quoted
from duetto.platform.chains.fitting import MAX_FEATURES
from duetto.platform.chains.kernels import Features
from duetto.platform.chains.signatures import Arrays
from duetto.platform.errors import InputError
from duetto.policies.inference.example_files import fitted_example, read_example
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.models import Model, open_model, uses_onnx
from duetto.policies.inference.programs import BUILT_IN, Program, import_object, load_program

# Profiling multiplies the example's batch by the first number, and its other varying dimensions by the second.
_SCALES = ((1, 0.25), (1, 0.5), (1, 2), (2, 0.5), (2, 1), (4, 0.25), (4, 0.5))


class ModelProgram(Program):
    def __init__(self, model: Model) -> None:
        super().__init__(model.steps, self._features, self._samples, self._make)
        self.model = model
        self._dimensions = model.signature.dimensions[:MAX_FEATURES]
        # The name matters, because some models have a sequence as their first dimension.
        self.batch = next((name for name in self._dimensions if "batch" in name.lower()), "")

    def _features(self, item: Arrays) -> Features:
        sizes = self.model.signature.check(item)
        return {name: sizes[name] for name in self._dimensions}

    def _samples(self) -> Iterator[Arrays]:
        """Yield the example, and then the example at other sizes. A size that the model fails on is left out."""
        signature, example = self.model.signature, self.model.example
        yield example
        batches = {spec.shape[0] for spec in signature.inputs if spec.shape}
        usual = self._features(example)
        tried, run = [usual], None
        for batch, other in _SCALES:
            sizes = {name: round(size * (batch if name in batches else other)) for name, size in usual.items()}
            if sizes in tried:
                continue
            tried.append(sizes)
            item = None
            with suppress(Exception):  # A model may raise anything.
                run = run or LocalDevice(CPU_CORE, "cpu", ()).prepare(*self.steps)
                run(resized := signature.resized(example, sizes))
                item = resized
            if item is not None:
                yield item

    def _make(self, path: Path | None, features: Features) -> Arrays:
        signature = self.model.signature
        if unknown := features.keys() - self._dimensions:
            raise InputError(f"the model has no varying dimension {min(unknown)!r}; it has {quoted(self._dimensions)}")
        example = fitted_example(signature, read_example(path), (), str(path)) if path else self.model.example
        return signature.resized(example, {name: round(size) for name, size in features.items()})


def open_program(
    source: str,
    *,
    example: str | Path | None = None,
    input_shape: tuple[int, ...] = (),
    allow_pickle: bool = False,
    blocks: Sequence[int] | None = None,
) -> Program:
    """Return the `Program` that `source` names, or else the model that it names, cut into blocks."""
    is_code = ":" in source and not uses_onnx(source) and not Path(source).is_file()
    if source in BUILT_IN or (is_code and isinstance(import_object(source), Program)):
        if example or input_shape:
            raise InputError(f"{source} is a program, which makes its own inputs; --example and --shape are for models")
        return load_program(source)
    return ModelProgram(
        open_model(source, example=example, input_shape=input_shape, allow_pickle=allow_pickle, blocks=blocks)
    )
