from norms.kernels import norm


def positive_rows(x):
    return norm(x[x[:, 0] > 0], None, True)
