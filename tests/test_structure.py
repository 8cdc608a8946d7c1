"""What the import linter cannot hold: no circle among modules, and stages that keep to themselves."""

from graphlib import TopologicalSorter

import grimp
import pytest

SHARED = {"destinations"}
USERS_OF_EVALUATE = {"tune", "export"}


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("regraft", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def stage_of(module):
    parts = module.split(".")
    return parts[2] if parts[1:2] == ["stages"] and len(parts) > 2 else None


def test_no_modules_import_each_other_in_a_circle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_stages_do_not_import_each_other(imports):
    pairs = {(stage_of(module), stage_of(imported)) for module in imports for imported in imports[module]}
    across = {(ours, theirs) for ours, theirs in pairs if ours and theirs and theirs not in (ours, *SHARED)}
    assert across == {(stage, "evaluate") for stage in USERS_OF_EVALUATE}


def test_only_the_list_of_stages_the_config_and_its_command_import_the_export_stage(imports):
    outside = (module for module in imports if stage_of(module) != "export")
    users = {module for module in outside if "export" in map(stage_of, imports[module])}
    assert users == {"regraft.flows.stages", "regraft.flows.config", "regraft.cli.export"}
