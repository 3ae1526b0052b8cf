"""Linked scripts on disk, so that a second process traces but does not compile.

The key is made of the graph that has just been traced, so no change to a loss, a module or a
constant can go unnoticed.
"""

import contextlib
import hashlib
import os
import pickle
import platform
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.runtime.cache_dir_utils import cache_dir

from fstep.compiler.passes.nodes import form_of, symbols_of
from fstep.compiler.size_guards import SizeGuards

from .processor import processor
from .replay import Linked, Symbol

_HOOKS = (
    *("pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass"),
    *("post_grad_custom_post_pass", "_pre_fusion_custom_pass", "_post_fusion_custom_pass"),
)


def key_of(module: fx.GraphModule, *options: Any) -> str:
    digest = hashlib.sha256(repr((_INSTALLATION, _settings(), _sizes(module), options)).encode())
    for piece in _contents(module):
        digest.update(b"%d:%b" % (len(piece), piece))
    return digest.hexdigest()


def load(key: str) -> Linked | None:
    """`None` unless the entry and its libraries are there, and whole."""
    if not _is_on():
        return None
    try:
        content = (_folder() / key).read_bytes()
        if hashlib.sha256(content[32:]).digest() != content[:32]:
            return None
        linked: Linked = pickle.loads(content[32:])
        paths = {path: _folder() / path for path, _ in [linked.runner, *linked.kernels]}
        if any(_library_name(path.read_bytes()) != path.name for path in paths.values()):
            return None
    except OSError:
        return None
    return _moved(linked, paths)


def store(key: str, linked: Linked) -> None:
    if not _is_on():
        return
    with contextlib.suppress(OSError):  # A full disk only costs the next process time.
        names = {}
        for path in {path for path, _ in [linked.runner, *linked.kernels]}:
            names[path] = Path(_library_name(library := path.read_bytes()))
            _write(_folder() / names[path], library)
        content = pickle.dumps(_moved(linked, names))
        _write(_folder() / key, hashlib.sha256(content).digest() + content)


def _is_on() -> bool:
    """Nothing says what a pass that the user has given Inductor does."""
    config = torch._inductor.config
    return not (config.force_disable_caches or any(getattr(config, k, None) for k in _HOOKS))


def _folder() -> Path:
    return Path(cache_dir()) / "fstep"


def _library_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}.so"


def _moved(linked: Linked, paths: dict[Path, Path]) -> Linked:
    def moved(symbol: Symbol) -> Symbol:
        return paths[symbol[0]], symbol[1]

    return replace(linked, runner=moved(linked.runner), kernels=list(map(moved, linked.kernels)))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _contents(module: fx.GraphModule) -> Iterator[bytes]:
    for node in module.graph.nodes:
        yield repr((node.name, node.op, str(node.target), node.args, node.kwargs)).encode()
        yield form_of(node).encode()
        if node.op == "get_attr":
            constant = getattr(module, node.target).detach().resolve_conj().resolve_neg()
            yield repr((constant.dtype, constant.shape, constant.stride())).encode()
            yield constant.flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _sizes(module: fx.GraphModule) -> Any:
    """All that is known of the symbolic sizes. Their hints choose among ways to fuse and sum."""
    values = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    if (env := getattr(detect_fake_mode(values), "shape_env", None)) is None:
        return None
    symbols = symbols_of(module.graph)
    assertions = [x.expr for group in env.deferred_runtime_asserts.values() for x in group]
    return [x.node.hint for x in symbols], SizeGuards.of(symbols), assertions, env.var_to_range


def _settings() -> Any:
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.get_deterministic_debug_mode(),
        torch._C._get_mkldnn_enabled(),
        sorted(torch._inductor.config.save_config_portable().items()),
    )


def _installation() -> Any:
    package = Path(__file__).parents[2]
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.h")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    versions = torch.__version__, torch.version.git_version, sys.version, platform.libc_ver()
    return digest, versions, processor()


_INSTALLATION = _installation()  # Now, since the files may be upgraded under a running process.
