"""Writes unusual and damaged forms of a file into the current directory: TEXT BYTECODE."""

import sys
from pathlib import Path

text = Path(sys.argv[1]).read_text()
bytecode = Path(sys.argv[2]).read_bytes()
windows = text.replace("\n", "\r\n")


def attribute(value: str) -> bytes:
    return f"module attributes {{test.value = {value}}} {{}}".encode()


def aliases(count: int, uses: int) -> bytes:
    lines = [f"#a{i + 1} = [{', '.join([f'#a{i}'] * uses)}]\n" for i in range(count)]
    return "".join(["#a0 = 1\n", *lines]).encode() + attribute(f"#a{count}")


for name, data in {
    "bom": windows.encode("utf-8-sig"),
    "utf16": windows.encode("utf-16"),
    "latin1": f"// caf\xe9\n{text}".encode("latin-1"),
    "harmless": attribute(f'["{"(" * 300}", {"affine_set<(i) : (i >= 0, i <= 4)>, " * 300}1]'),
    "junk": b"\x7fELF\x02\x01\x00\xff",
    "not-utf8": b'"\xff\xfe"() : () -> ()',
    "cut-utf16": windows.encode("utf-16")[:-1],
    "cut-bytecode": bytecode[:-9],
    "deep": attribute("[" * 100_000),
    "chain": attribute(f"affine_map<(i) -> ({'i + ' * 100_000}i)>"),
    "doubling": aliases(60, uses=2),
    "alias-chain": aliases(1000, uses=1),
}.items():
    Path(name).write_bytes(data)

with open("huge", "wb") as sparse:
    sparse.truncate(2**30 + 1)
