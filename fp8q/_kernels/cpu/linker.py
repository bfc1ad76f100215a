"""Putting an object file into executable memory.

LLVM can do that for any file, but loading it takes a tenth of a short run, and 50 MB. The files that Numba makes on
x86-64 Linux need only a few absolute addresses filled in, so this module does that, and leaves other files to LLVM.
The memory is never freed, since a thread may be in a kernel when Python exits.

The layouts and numbers are those of the System V ABI for ELF64.
"""

import ctypes
import mmap
import struct
from typing import NamedTuple

_IDENTITY = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<18xH20xQ12xH")  # the machine, and the offset and length of the table of sections
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_RELOCATION = struct.Struct("<QIIq")  # the offset in its section, the kind, the symbol's number and the addend
_ADDRESS = struct.Struct("<Q")

_EM_X86_64, _R_X86_64_64 = 62, 1
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_WRITE = 1
_SHN_UNDEF = 0
_MAP_FAILED = -1


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # for a table of symbols, the section that holds their names
    info: int  # for a table of relocations, the section that they change
    alignment: int


class _Symbol(NamedTuple):
    name: int  # an offset into the table of names
    section: int
    offset: int


class _Unsupported(Exception):
    """The file needs more than this module does, or the system refused the memory."""


def link(object_file: bytes, symbol: str) -> int:
    """Load the file, and return the address of the function `symbol`."""
    try:
        return _link_directly(object_file, symbol)
    except _Unsupported:
        return _link_with_llvm(object_file, symbol)


def _link_directly(object_file: bytes, symbol: str) -> int:
    elf = _Elf(object_file)
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(len(object_file))
    libc.mmap.restype = ctypes.c_ssize_t
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    base = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, ctypes.c_int64(0))
    if base == _MAP_FAILED:
        raise _Unsupported
    ctypes.memmove(base, elf.relocated(base, libc), size.value)
    if libc.mprotect(ctypes.c_void_p(base), size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise _Unsupported
    return base + elf.offset_of(elf.find(symbol))


def _link_with_llvm(object_file: bytes, symbol: str) -> int:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    engine.detach()
    return address


class _Elf:
    """An x86-64 object file. It is loaded whole and read-only, so each section stays at its offset in the file."""

    def __init__(self, content: bytes) -> None:
        machine, table, count = _HEADER.unpack_from(content)
        if not content.startswith(_IDENTITY) or machine != _EM_X86_64:
            raise _Unsupported
        self._content = content
        self._sections = list(map(_Section._make, _SECTION.iter_unpack(content[table:][: count * _SECTION.size])))
        [symbols] = self._of_kind(_SHT_SYMTAB)
        self._symbols = list(map(_Symbol._make, _SYMBOL.iter_unpack(self._bytes(symbols))))
        self._names = self._bytes(self._sections[symbols.link])

    def find(self, name: str) -> _Symbol:
        return next(symbol for symbol in self._symbols if self._name(symbol) == name)

    def offset_of(self, symbol: _Symbol) -> int:
        """Where a symbol is in the file. It must lie in code or constants that are aligned there."""
        if symbol.section >= len(self._sections):  # it is absolute, or has yet to be allocated
            raise _Unsupported
        section = self._sections[symbol.section]
        if section.kind != _SHT_PROGBITS or section.flags & _SHF_WRITE or section.offset % max(section.alignment, 1):
            raise _Unsupported
        return section.offset + symbol.offset

    def relocated(self, base: int, library: ctypes.CDLL) -> bytes:
        """The file with its addresses filled in, for loading at `base`. `library` has the functions that it calls."""
        image = bytearray(self._content)
        for table in self._of_kind(_SHT_RELA):
            for offset, kind, number, addend in _RELOCATION.iter_unpack(self._bytes(table)):
                if kind != _R_X86_64_64:
                    raise _Unsupported
                address = self._address(self._symbols[number], base, library)
                _ADDRESS.pack_into(image, self._sections[table.info].offset + offset, address + addend)
        return bytes(image)

    def _address(self, symbol: _Symbol, base: int, library: ctypes.CDLL) -> int:
        if symbol.section != _SHN_UNDEF:
            return base + self.offset_of(symbol)
        function = getattr(library, self._name(symbol), None)
        if function is None or (address := ctypes.cast(function, ctypes.c_void_p).value) is None:
            raise _Unsupported
        return address

    def _name(self, symbol: _Symbol) -> str:
        return self._names[symbol.name : self._names.index(0, symbol.name)].decode()

    def _of_kind(self, kind: int) -> list[_Section]:
        return [section for section in self._sections if section.kind == kind]

    def _bytes(self, section: _Section) -> bytes:
        return self._content[section.offset : section.offset + section.size]
