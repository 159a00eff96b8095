from norms.kernels import norm


def rms_norm(x):
    return norm(x, None, True)
