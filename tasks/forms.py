"""How a deployment's form shows a flow's parameters."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import Field, WithJsonSchema

Body = TypeVar("Body", bound=Callable[..., Any])

# In place of a field for each of more than a hundred settings. They are still checked when the run starts.
AS_ONE_BOX = WithJsonSchema({"type": "object", "title": "Settings as JSON"})


def first_in_form(*names: str) -> Callable[[Body], Body]:
    """Callers rely on the order of the signature, so the form gets its own. Prefect reads it from a default's Field."""

    def decorate(body: Body) -> Body:
        signature = inspect.signature(body)
        order = list(dict.fromkeys([*names, *signature.parameters]))
        placed = [
            each.replace(default=Field(each.default, json_schema_extra={"position": order.index(name)}))
            if each.default is not each.empty
            else each
            for name, each in signature.parameters.items()
        ]
        body.__signature__ = signature.replace(parameters=placed)  # type: ignore[attr-defined]
        return body

    return decorate
