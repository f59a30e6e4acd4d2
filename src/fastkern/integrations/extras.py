"""Names the extra that an integration needs."""

from importlib.util import find_spec


def require(library: str) -> None:
    if find_spec(library) is None:
        raise ModuleNotFoundError(
            f"fastkern.integrations.{library} needs {library}, which is not installed; "
            f"install fastkern with its extra [{library}]",
            name=library,
        )
