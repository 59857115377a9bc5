"""Makes a failing program as small as it can be, one edit at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from .program import NAME, Program, Statement, marked, tuple_of

# A size, an index or a width, but no part of a name, of a float or of a seed.
_INTEGER = re.compile(r"(?<![\w.=])\d+(?![\w.])")
_MAX_ATTEMPTS = 150


def shrink(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    """`still_fails` must also refuse a program that an edit has made invalid."""
    tried = {program}
    while len(tried) < _MAX_ATTEMPTS:
        for candidate in map(Program.pruned, _simpler(program)):
            if candidate not in tried:
                tried.add(candidate)
                if still_fails(candidate):
                    program = candidate
                    break
        else:
            break
    return program


def _simpler(program: Program) -> Iterator[Program]:
    known = program.arguments()
    for statement in program.body:
        known[statement.name] = statement.evaluate(known)
    yield replace(program, autocast=None, islands=frozenset())
    yield replace(program, schedule_seed=None)
    yield replace(program, is_taken_as_large=False)
    yield replace(program, through_dynamo=False)
    yield from _fewer_resizings(program)
    for end, statement in enumerate(program.body, 1):
        last = (statement.name,)
        used = last if program.differentiated else ()
        yield replace(program, body=program.body[:end], outputs=last, differentiated=used)
        if len(program.outputs) > 1:
            yield replace(program, outputs=tuple(n for n in program.outputs if n != statement.name))
    for statement in reversed(program.body):
        yield from _without(program, statement, known)
    for statement in program.inputs:
        yield _edited(program, statement.expression, _plain(program, known[statement.name]))
        yield _edited(
            program, statement.expression, statement.expression.replace("=True", "=False")
        )
    text = " ".join(statement.expression for statement in (*program.inputs, *program.body))
    for number in sorted({int(digits) for digits in _INTEGER.findall(text)}, reverse=True):
        for smaller in sorted({2, number // 8, number // 2} & set(range(2, number))):
            resizings = tuple(
                tuple((smaller if old == number else old, new) for old, new in resizing)
                for resizing in program.resizings
            )
            edited = _substituted(program, _INTEGER, str(number), str(smaller))
            yield replace(edited, resizings=resizings)


def _fewer_resizings(program: Program) -> Iterator[Program]:
    """An empty resizing repeats the first call, and so tests `dynamic=True` alone."""
    for resizing in program.resizings:
        yield replace(program.resized(()), through_dynamo=True)
        yield replace(program, resizings=(resizing,))
        for dropped in resizing:
            yield replace(program, resizings=(tuple(p for p in resizing if p != dropped),))


def _without(program: Program, statement: Statement, known: dict[str, Tensor]) -> Iterator[Program]:
    """The statement's users get one of its operands, or else a new argument."""
    result = known[statement.name]
    rest = replace(program, body=tuple(s for s in program.body if s != statement))
    for operand in statement.operands:
        if known[operand].dtype == result.dtype:
            yield _substituted(rest, NAME, statement.name, operand)
    name = f"x{max(int(s.name[1:]) for s in program.inputs) + 1}"
    for special in (False, True):
        inputs = (*rest.inputs, Statement(name, _plain(program, result, special)))
        yield _substituted(replace(rest, inputs=inputs), NAME, statement.name, name)


def _plain(program: Program, like: Tensor, special: bool = False) -> str:
    shape = tuple_of(map(marked if program.resizings else str, like.shape))
    return f"values({shape}, {like.dtype}, seed=0{', special=True' * special})"


def _mapped(program: Program, edit: Callable[[str], str]) -> Program:
    inputs, body = (
        tuple(replace(statement, expression=edit(statement.expression)) for statement in statements)
        for statements in (program.inputs, program.body)
    )
    outputs = tuple(dict.fromkeys(map(edit, program.outputs)))
    used = tuple(dict.fromkeys(map(edit, program.differentiated)))
    return replace(program, inputs=inputs, body=body, outputs=outputs, differentiated=used)


def _edited(program: Program, old: str, new: str) -> Program:
    return _mapped(program, lambda expression: new if expression == old else expression)


def _substituted(program: Program, words: re.Pattern[str], old: str, new: str) -> Program:
    return _mapped(program, lambda text: words.sub(lambda m: new if m[0] == old else m[0], text))
