"""A unit's back end, which is a torch device or an execution provider of ONNX Runtime."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from duetto.platform.errors import DuettoError
from duetto.platform.topology import DeviceGroup, DeviceKind
from duetto.policies.inference.extras import require_extra
from duetto.policies.inference.programs import error_summary

CPU_PROVIDER = "CPUExecutionProvider"
_DEFAULT_TORCH_DEVICES = {"cpu": "cpu", "gpu": "cuda:{number}"}
_DEFAULT_PROVIDERS = {"cpu": (CPU_PROVIDER, ()), "gpu": ("CUDAExecutionProvider", (("device_id", "{number}"),))}
_FATAL_ONLY = 4  # Errors are raised as exceptions, so ONNX Runtime need not log them as well.


class BackendError(DuettoError):
    """The back end that a unit names is missing or does not start."""


class UnsupportedError(BackendError):
    """The unit cannot run this step, though another unit may."""


@dataclass(frozen=True)
class Backend:
    """This holds what a unit names in the topology. Whatever it leaves out has a default for CPUs and GPUs."""

    torch_device: str | None = None
    provider: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    cpu_fallback: bool = False

    @classmethod
    def of(cls, group: DeviceGroup) -> Self:
        options = tuple((name, str(value)) for name, value in group.provider_options.items())
        return cls(group.torch_device, group.provider, options, group.cpu_fallback)

    @property
    def is_named(self) -> bool:
        return bool(self.torch_device or self.provider)

    def torch_device_for(self, kind: DeviceKind, number: int) -> str | None:
        device = self.torch_device or _DEFAULT_TORCH_DEVICES.get(kind)
        return device and device.replace("{number}", str(number))

    def provider_for(self, kind: DeviceKind, number: int, unit: str) -> "Provider":
        """Return the execution provider, after checking that this build of ONNX Runtime has it."""
        if not self.provider and kind not in _DEFAULT_PROVIDERS:
            raise UnsupportedError(f"{unit!r} names no `provider`, so it cannot run ONNX models")
        name, options = (self.provider, self.options) if self.provider else _DEFAULT_PROVIDERS[kind]
        if name not in (available := onnx_runtime().get_available_providers()):
            raise (BackendError if self.provider else UnsupportedError)(
                f"{unit!r} needs {name}, and the installed ONNX Runtime has only {', '.join(available)}; "
                "install a build that has it"
            )
        numbered = {key: value.replace("{number}", str(number)) for key, value in options}
        return Provider(name, numbered, self.cpu_fallback)


@dataclass(frozen=True)
class Provider:
    name: str = CPU_PROVIDER
    options: dict[str, str] | None = None
    cpu_fallback: bool = False

    def open_session(self, model: bytes, data_folder: Path, threads: int = 1, *, optimised: bool = True) -> Any:
        """Return a session that runs on this provider. Left alone, ONNX Runtime would use the CPU after any failure."""
        runtime = onnx_runtime()
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, _FATAL_ONLY
        if not optimised:
            settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
        # Several sessions share a unit, so the threads of one must not spin while another runs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if self.name != CPU_PROVIDER and not self.cpu_fallback:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        try:
            session = runtime.InferenceSession(model, settings, [(self.name, self.options or {})], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            if "fallback to CPU EP has been explicitly disabled" in str(error):
                raise UnsupportedError(
                    f"{self.name} lacks some of the operations; with `cpu_fallback: true` they would run on the CPU"
                ) from error
            raise BackendError(f"{self.name} cannot load the model: {error_summary(error)}") from error
        if self.name not in session.get_providers():
            raise BackendError(f"{self.name} did not start; check its driver, its libraries and `provider_options`")
        session._model_bytes = None  # The session would keep this second copy of the weights in order to fall back.
        return session


def onnx_runtime() -> Any:
    """Import ONNX Runtime with its telemetry off. It reads the variable once, when it starts."""
    require_extra("onnx", "an ONNX model", only="onnxruntime")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
