class Decode:
    params, param_names = ("tiny",), ("model",)

    def time_token(self, model):
        pass
