from norms.kernels import norm


def layer_norm(x, bias):
    return norm(x, bias, False)
