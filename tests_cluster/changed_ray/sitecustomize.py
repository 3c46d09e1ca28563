"""Makes the installed Ray another release, in every process: its source is edited as it is imported."""

import json
import os
from importlib.machinery import SourceFileLoader

EDITS = json.loads(os.environ["EDITS_TO_RAY"])
unchanged_code = SourceFileLoader.get_code


def get_code(loader, name):
    if name.partition(".")[0] == "ray":
        source = original = loader.get_source(name)
        for old, new in EDITS.items():
            source = source.replace(old, new)
        if source != original:
            return compile(source, loader.path, "exec", dont_inherit=True)
    return unchanged_code(loader, name)


SourceFileLoader.get_code = get_code
