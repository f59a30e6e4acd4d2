from importlib.util import find_spec

if find_spec("transformers") is None:
    collect_ignore_glob = ["*.py"]
