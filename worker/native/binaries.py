"""Reads the names of the kernels in compiled objects."""

import ctypes
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ELF_64 = b"\x7fELF\x02"
_NVIDIA, _AMD = 190, 224
_SYMBOL_TABLES = (2, 11)
_NVIDIA_ENTRY_POINT = 0x10
_AMD_DESCRIPTOR = ".kd"


def kernels_in(folder: Path) -> set[str]:
    """Each `__global__` function, mangled and demangled, in the form that `canonical` gives.

    From the objects, because a library also holds the kernels of whatever it links statically.
    """
    names: set[str] = set()
    for path in folder.glob("*.o"):
        data = path.read_bytes()
        for image in re.finditer(_ELF_64, data):
            with suppress(struct.error, ValueError, IndexError):  # The four bytes, by chance.
                names.update(_entry_points(data, image.start()))
    return {canonical(spelling) for name in names for spelling in (name, _demangled(name))}


def canonical(name: str) -> str:
    """Demanglers differ in their spaces, and AMD's traces may name a kernel's descriptor."""
    return name.removesuffix(" [clone .kd]").removesuffix(_AMD_DESCRIPTOR).replace(" ", "")


def _entry_points(data: bytes, start: int) -> Iterator[str]:
    machine, table_at, header_size, count = struct.unpack_from("<18xH20xQ10xHH", data, start)
    if machine not in (_NVIDIA, _AMD):
        return
    sections = [
        struct.unpack_from("<4xI16xQQI", data, start + table_at + index * header_size)
        for index in range(count)
    ]
    for kind, offset, size, link in sections:
        if kind not in _SYMBOL_TABLES:
            continue
        symbols = data[start + offset : start + offset + size]
        for name_at, flags in struct.iter_unpack("<IxB18x", symbols):
            first = start + sections[link][1] + name_at
            name = data[first : data.index(0, first)].decode()
            if name.endswith(_AMD_DESCRIPTOR) if machine == _AMD else flags & _NVIDIA_ENTRY_POINT:
                yield name.removesuffix(_AMD_DESCRIPTOR)


def _demangled(name: str) -> str:
    """By the function that PyTorch's profiler uses."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(name.encode(), None, None, None)
    if not address:
        return name
    text = ctypes.string_at(address).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text
