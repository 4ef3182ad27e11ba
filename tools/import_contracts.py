"""The import-linter contract that keeps each package's private modules to itself."""

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output

#: The package whose modules every other package may import.
SHARED_PACKAGE = "_core"


def is_forbidden(importer: str, imported: str) -> bool:
    """Return whether ``imported`` is a private module of a package other than ``importer``'s."""
    importer_package = importer.split(".")[1:2]
    package, *submodules = imported.split(".")[1:] or [SHARED_PACKAGE]
    is_private = any(name.startswith("_") for name in submodules)
    return is_private and package not in (SHARED_PACKAGE, *importer_package)


class PrivateModulesContract(Contract):
    """No package imports a private module of another, except those of `SHARED_PACKAGE`."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        """Find the forbidden imports in ``graph``."""
        violations = [
            f"{importer} imports {imported}"
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if is_forbidden(importer, imported)
        ]
        return ContractCheck(kept=not violations, metadata={"violations": violations})

    def render_broken_contract(self, check: ContractCheck) -> None:
        """Print each forbidden import."""
        for violation in check.metadata["violations"]:
            output.print_error(violation)
