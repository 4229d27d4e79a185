"""Triton's interpreter works out the same few types anew for every operation. This keeps them.

Each answer still comes from Triton's own code, once. A type's name says all about it.
"""

from unittest import mock

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _remembering(function, key):
    answers = {}

    def remembered(*arguments):
        try:
            return answers[key(*arguments)]
        except KeyError:
            return answers.setdefault(key(*arguments), function(*arguments))

    return remembered


def _fields_set_by(owner):
    initialise = owner.__init__

    def fields(*arguments):
        blank = object.__new__(owner)
        initialise(blank, *arguments)
        return vars(blank)

    return fields


_block_fields = _remembering(
    _fields_set_by(tl.block_type),
    # As text, because Triton refuses a size of 16.0, which equals 16.
    lambda element, shape: (element.name, *[str(getattr(size, "value", size)) for size in shape]),
)
_tensor_fields = _remembering(_fields_set_by(tl.tensor), lambda _, type: type.name)
_broadcast = TritonSemantic.broadcast_impl_value


def _start_block_type(self, element_ty, shape):
    self.__dict__ = _block_fields(element_ty, shape)


def _start_tensor(self, handle, type):
    self.__dict__ = {**_tensor_fields(None, type), "handle": handle}


def _broadcast_unless_alike(semantic, left, right):
    are_alike = left.handle.data.shape == right.handle.data.shape
    if are_alike and left.type.is_block() == right.type.is_block():
        return left, right
    return _broadcast(semantic, left, right)


def _patch(owner, name, key):
    return owner, name, _remembering(getattr(owner, name), key)


_REPLACEMENTS = [
    (tl.block_type, "__init__", _start_block_type),
    (tl.tensor, "__init__", _start_tensor),
    (TritonSemantic, "broadcast_impl_value", _broadcast_unless_alike),
    _patch(tl.block_type, "with_element_ty", lambda block, element: (block.name, element.name)),
    _patch(tl.block_type, "to_ir", lambda block, _: block.name),
    _patch(interpreter, "_get_np_dtype", lambda dtype: dtype.name),
    _patch(
        TritonSemantic,
        "computation_type_impl",
        lambda _, a, is_number, b, *flags: (a.name, is_number, b.name, flags),
    ),
]


def keep_types(stack):
    for replacement in _REPLACEMENTS:
        stack.enter_context(mock.patch.object(*replacement))
