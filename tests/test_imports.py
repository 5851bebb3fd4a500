from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """Lazy, function-level and TYPE_CHECKING imports count. `static_order` raises `CycleError`."""
    graph = grimp.build_graph("pgtasks", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "pgtasks.worker.in_process" in imports["pgtasks.app"]
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
