import ast
from pathlib import Path

import pytest
import torch

import lightning_sac
from lightning_sac.training import compat

COMPAT = {"training/compat.py", "training/backends/compiler.py"}
OF_OTHER_LIBRARIES = {
    "_asdict",
    "_replace",
    "_fields",
    "_make",
    "_actions",
    "_action_groups",
    "_group_actions",
    "_getvalue",
    "_max_episode_steps",
}
"""Those of named tuples, argparse and numba."""


def private_names(nodes):
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "lightning.")):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def defined_names(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield getattr(node, "id", None) or node.attr


def test_only_compat_touches_private_names_of_lightning_and_torch():
    root = Path(lightning_sac.__file__).parent
    files = {
        path.relative_to(root).as_posix(): list(ast.walk(ast.parse(path.read_text())))
        for path in root.rglob("*.py")
    }
    ours = {name for path, nodes in files.items() if path not in COMPAT for name in defined_names(nodes)}
    foreign = {path: private_names(nodes) - ours - OF_OTHER_LIBRARIES for path, nodes in files.items()}
    # Their layers cannot import compat.py.
    assert foreign.pop("algorithm/update.py") == {"_version"}
    assert foreign.pop("export/c_graph.py") == {"_native_batch_norm_legit_no_training"}
    assert {path for path, found in foreign.items() if found} == COMPAT


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_short_step_is_the_optimizers_own_or_declines(kind):
    ours, theirs = ([torch.nn.Parameter(torch.ones(size)) for size in (3, 2)] for _ in range(2))
    short, usual = (
        kind(weights, lr=0.1, betas=(0.8, 0.9), weight_decay=0.3, fused=True) for weights in (ours, theirs)
    )
    taken = []
    for _ in range(3):
        ours[0].grad = theirs[0].grad = torch.randn(3)
        taken.append(compat.step_fused_adam(short))
        if not taken[-1]:
            short.step()
        usual.step()
    assert taken == [False, True, True]  # The first step makes the state.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    short.register_step_pre_hook(lambda *_: None)
    assert not compat.step_fused_adam(short)
