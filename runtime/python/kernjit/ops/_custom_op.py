"""The functions as custom ops, for torch.compile and dispatch modes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from ._gate import is_traced, refuse_distributed
from ._views import ViewWriter

_Result = TypeVar("_Result")

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # Of each op. Unlike the op, its function can be rehearsed.


class CustomOp:
    """Registers `torch.ops.kernjit.<name>`. With `writes_views`, what it writes may be a view of the caller's."""

    def __init__(
        self,
        name: str,
        schema: str,
        function: Callable[..., Any],
        fake: Callable[..., Any] = lambda *_: None,
        *,
        writes_views: bool = False,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        arguments = torch._C.parse_schema(name + schema).arguments
        self.names = [argument.name for argument in arguments]
        written = [i for i, argument in enumerate(arguments) if argument.is_write]
        mutated = [self.names[i] for i in written]
        self.op = torch.library.custom_op(
            f"kernjit::{name}", function, mutates_args=mutated, schema=schema, tags=tags
        )
        self.op.register_fake(fake)
        FUNCTIONS[getattr(torch.ops.kernjit, name).default] = function
        self.writer = (
            ViewWriter(name, schema, self.names.index("options"), written, function, fake)
            if writes_views
            else None
        )


def dispatch(function: Callable[..., _Result], op: CustomOp, *arguments: Any) -> _Result:
    """Calls a function, or its custom op if PyTorch is watching. The op costs more than the launch."""
    if not is_traced():
        return function(*arguments)
    refuse_distributed(zip(op.names, arguments, strict=False))
    with torch.no_grad():
        if op.writer is not None and torch.compiler.is_dynamo_compiling():
            return cast(_Result, op.writer.trace(*arguments, *[None] * (len(op.names) - len(arguments))))
        return cast(_Result, op.op(*arguments))
