"""Hides each of torch's private names in turn from a fresh import of the library.

torch needs many of them itself, so they are hidden from the probes and not deleted. That no code
goes round the probes is a test of its own. Prints what each feature did, as JSON.
"""

import gc
import json
import multiprocessing
import pkgutil
import sys
import warnings

import torch
import torch._dynamo  # Imported once, for all the forks.
import torch._functorch.aot_autograd

from tests.support import every_feature

FEATURES = {
    "usual": ("attention", "routing"),
    "all": ("attention", "transforms", "routing", "checkpointing", "graphs", "ring", "compiling"),
}


def run_without(hidden):
    """The paths that were probed, and each feature's error or None."""
    probed, resolve = [], pkgutil.resolve_name

    def resolve_unless_hidden(path):
        probed.append(path)
        if path == hidden:
            raise AttributeError(path)
        return resolve(path)

    pkgutil.resolve_name = resolve_unless_hidden
    import sdpa
    import sdpa._compat.subclasses

    errors = {}
    for name in FEATURES["all" if hidden is None else sys.argv[1]]:
        try:
            getattr(every_feature, name)(sdpa)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return probed, errors


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()  # Or each fork would walk all of torch, and copy its pages.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        paths, errors = pool.apply(run_without, (None,))
        assert not errors, errors
        print(json.dumps({path: pool.apply(run_without, (path,))[1] for path in set(paths)}))
