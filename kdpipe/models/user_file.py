"""Runs a user's Python file, for a model or a method."""

import contextlib
import importlib
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from kdpipe.errors import InputError, KdpipeError
from kdpipe.facts.models import Blueprint
from kdpipe.files import file_digest
from kdpipe.job import Job
from kdpipe.specs.user_code import file_token, imports_digest, local_imports


def locate(name: str, job: Job, reads: Sequence[str] = ()) -> Path:
    """The file of a model or method, once it and the files that it `reads` are seen to be unchanged."""
    token = file_token(name)
    path = Path(job.files[token])
    if not token.startswith(file_digest(path)):
        raise KdpipeError(f"{path} changed during the run.")
    for digest in reads:
        job.file(digest)
    return path


@contextlib.contextmanager
def opened(name: str, imports: str, job: Job, reads: Sequence[str] = ()) -> Iterator[Any]:
    """The function or class that `DIGEST.py:NAME` names. An error, inside the block too, gives the file and line."""
    attribute = name.partition(".py:")[2]
    if imports_digest(path := locate(name, job, reads)) != imports:
        raise KdpipeError(f"A module that {path} imports changed during the run.")
    module = sys.modules["kdpipe_user_file"] = types.ModuleType("kdpipe_user_file")
    module.__file__ = str(path)
    # Bytecode files are matched by size and whole seconds, so they could hide a quick edit.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    imported = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        if not callable(getattr(module, attribute, None)):
            raise InputError(f'{path} has no function or class "{attribute}".')
        yield getattr(module, attribute)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{path}{where}: {attribute} failed with {error!r}.") from error
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        with contextlib.suppress(ValueError):
            sys.path.remove(str(path.parent))
        local = set(map(str, local_imports(path)))
        for known in sys.modules.keys() - imported:  # the next build must see their edits
            if getattr(sys.modules[known], "__file__", None) in local:
                del sys.modules[known]


def build(blueprint: Blueprint, job: Job, pretrained: bool) -> nn.Module:
    with opened(blueprint.model, blueprint.imports, job, blueprint.reads) as factory:
        model = factory(num_classes=blueprint.classes)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
    return model
