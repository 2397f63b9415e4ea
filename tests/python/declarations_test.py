"""What the package declares through ctypes must be what c.h declares."""

import ctypes
import importlib
import pkgutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import harness
import shardlib
from shardlib import _c, errors
from shardlib.torch import _bank, _dlpack, _ranks

INCLUDE = Path(__file__).parents[2] / "include"
RENAMED_ERRORS = {"OutOfMemory": "out_of_memory", "SystemCall": "system", "Rank": "rank_failed"}
# `kind<T>` names a type as `kind_of` does.
PRELUDE = """
#include <shardlib/interop/c.h>
#include <cstddef>
#include <cstdio>
#include <type_traits>

template <class T> void kind(bool is_pointee = false) {
  if constexpr (std::is_pointer_v<T>) {
    std::printf("pointer");
    if (!is_pointee) { std::printf("-to-"); kind<std::remove_pointer_t<T>>(true); }
  } else if constexpr (requires { sizeof(T); }) {
    std::printf("%s%zu", std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int"
                       : std::is_unsigned_v<T> ? "uint" : "bytes", sizeof(T));
  }
}
template <class... Argument> void arguments(int (*)(Argument...)) {
  ((kind<Argument>(), std::printf(" ")), ...);
}
"""


def kind_of(kind, is_pointee=False):
    if issubclass(kind, ctypes._Pointer):
        return "pointer" if is_pointee else f"pointer-to-{kind_of(kind._type_, True)}"
    if kind in (ctypes.c_void_p, ctypes.c_char_p) or issubclass(kind, ctypes._CFuncPtr):
        return "pointer"
    if issubclass(kind, ctypes.Structure | ctypes.Array):
        return f"bytes{ctypes.sizeof(kind)}"
    name = "float" if kind._type_ in "fd" else "int" if kind._type_.islower() else "uint"
    return f"{name}{ctypes.sizeof(kind)}"


def declared():
    found = {}
    for module in pkgutil.walk_packages(shardlib.__path__, "shardlib."):
        found |= {id(each): each for each in vars(importlib.import_module(module.name)).values()}
    return found.values()


def number(expression):
    return f'std::printf("%lld ", static_cast<long long>({expression}));'


def claims_on_layouts():
    """Each is a name, C++ that prints some words, and the words that the package expects."""
    for kind in declared():
        if isinstance(kind, type) and kind.__name__.startswith("shardlib_"):
            struct = kind.__name__
            yield struct, number(f"sizeof({struct})"), [ctypes.sizeof(kind)]
            for name, field in kind._fields_:
                code = (
                    number(f"offsetof({struct}, {name})") + f"kind<decltype({struct}::{name})>();"
                )
                yield f"{struct}.{name}", code, [getattr(kind, name).offset, kind_of(field)]


def claims_on_functions():
    for function in declared():
        if isinstance(function, _c.Function):
            code = f"arguments(static_cast<decltype(&{function.name})>(nullptr));"
            yield function.name, code, [*map(kind_of, function.argument_types)]


def claims_on_numbers():
    numbers = {str(dtype).removeprefix("torch."): value for dtype, value in _dlpack.DTYPES.items()}
    numbers |= {strategy: value for value, strategy in enumerate(_bank.STRATEGIES)}
    numbers |= {each.name: each.value for each in (*_bank.Array, *_ranks.Reduction)}
    numbers |= {f"wrote_{each.name}": each.value for each in _bank.Written}
    for value, kind in enumerate(errors.KINDS, 1):
        name = kind.__name__.removesuffix("Error")
        numbers[f"error_{RENAMED_ERRORS.get(name, name)}"] = value
    for name, value in numbers.items():
        yield name, number(f"SHARDLIB_{name.upper()}"), [value]


@unittest.skipUnless(harness.DEVICE.type == "cpu", "the run on CPUs covers it")
class Declarations(unittest.TestCase):
    def test_structures_functions_and_numbers(self):
        claims = [*claims_on_layouts(), *claims_on_functions(), *claims_on_numbers()]
        names = {name for name, _, _ in claims}
        self.assertLessEqual({"shardlib_adamw_piece.eps", "shardlib_fsdp_create"}, names)
        body = "\n".join(f'{code} std::puts("");' for _, code, _ in claims)
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(folder, "claims.cpp"), Path(folder, "claims")
            source.write_text(f"{PRELUDE}\nint main() {{\n{body}\n}}\n")
            subprocess.run(["c++", "-std=c++20", f"-I{INCLUDE}", source, "-o", program], check=True)
            lines = subprocess.check_output([program], text=True).splitlines()

        wrong = []
        for (name, _, expected), line in zip(claims, lines, strict=True):
            words = line.split()
            # An untyped pointer may stand for any.
            if len(words) != len(expected) or any(
                str(own) not in (word, word.partition("-")[0])
                for own, word in zip(expected, words, strict=True)
            ):
                wrong.append(f"{name} is {words} in c.h, but {expected} in the package")
        self.assertFalse(wrong, "\n".join(wrong))
