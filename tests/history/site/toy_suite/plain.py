"""Each kind of benchmark that asv knows."""


class Typed:
    params = ((256, 0.5, None, (1, "a"), "<img src=x> & 'q' = #1?"), (True, int))

    def time_call(self, *_):
        pass


class Bare:
    def mem_list(self):
        return []

    def peakmem_list(self):
        pass

    def timeraw_import(self):
        return "import json"

    def track_count(self):
        return 0


def time_alone():
    pass


def track_named():
    return 1


track_named.pretty_name, track_named.unit = "<img src=x> named", "<img src=x>"
