class Nested:
    params = (1, 2)

    def time_call(self, size):
        pass


def track_depth():
    return 2
