"""Keeps a cgroup's processes from some character devices. In cgroup v2 that takes a BPF program, and so root."""

import ctypes
import os
import struct

_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_TYPE_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # Filters above and below this one apply too, so none of them can lift it.
_CHARACTER_DEVICE = 2
_LOAD_WORD, _AND, _SET, _SKIP_UNLESS_EQUAL, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95
_RESULT, _CONTEXT, _TYPE, _MAJOR, _MINOR = range(5)  # registers


def deny_devices(cgroup: int, devices: list[tuple[int, int]]) -> None:
    """`cgroup` is a descriptor of its folder. Each device is a major and a minor number."""
    steps = [
        _step(_LOAD_WORD, _TYPE, _CONTEXT, offset=0),
        _step(_AND, _TYPE, value=0xFFFF),  # The upper half says whether it is to be read or written.
        _step(_LOAD_WORD, _MAJOR, _CONTEXT, offset=4),
        _step(_LOAD_WORD, _MINOR, _CONTEXT, offset=8),
        _step(_SET, _RESULT, value=0),
    ]
    for major, minor in devices:
        steps += [
            _step(_SKIP_UNLESS_EQUAL, _TYPE, offset=3, value=_CHARACTER_DEVICE),
            _step(_SKIP_UNLESS_EQUAL, _MAJOR, offset=2, value=major),
            _step(_SKIP_UNLESS_EQUAL, _MINOR, offset=1, value=minor),
            _step(_EXIT),
        ]
    steps += [_step(_SET, _RESULT, value=1), _step(_EXIT)]
    code, licence = ctypes.create_string_buffer(b"".join(steps)), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    program = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(steps), *addresses))
    try:
        _bpf(_PROG_ATTACH, struct.pack("IIII", cgroup, program, _ATTACH_TYPE_CGROUP_DEVICE, _ALLOW_MULTI))
    finally:
        os.close(program)


def _step(operation: int, target: int = 0, source: int = 0, *, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("BBhi", operation, source << 4 | target, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _SYSCALL.get(os.uname().machine)) is None:
        raise OSError(f"device filters are not supported on {os.uname().machine}")
    result: int = ctypes.CDLL(None, use_errno=True).syscall(number, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the kernel refused a device filter: {os.strerror(ctypes.get_errno())}")
    return result
