import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("asv") else ["test_*.py", "site"]
