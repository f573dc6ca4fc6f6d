from graphlib import TopologicalSorter

import grimp


def test_no_module_of_the_replay_imports_itself_through_others():
    graph = grimp.build_graph("duetto", cache_dir=None)
    modules = graph.find_descendants("duetto.replay")
    assert "duetto.replay.report.page" in modules
    TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in modules}).prepare()
