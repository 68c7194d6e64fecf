"""An import-linter contract: no files import each other in a circle, for type checking either."""

from graphlib import CycleError, TopologicalSorter

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class NoImportCircles(Contract):
    """The built-in contracts compare whole packages, and this one compares files."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(reversed(check.metadata["circle"])))
