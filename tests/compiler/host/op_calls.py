"""Calls of every row in the table of PyTorch operations, as text, by the rows' names.

`{f}` is the row's name. `x`, `y` and `z` are floats of one shape, and `k` and `m` integers of that
shape, of which `m` is positive. `i` holds three rows' numbers, and `j` three different ones.
"""

_UNARY = (
    "neg negative abs absolute floor ceil round trunc fix square sign exp exp2 expm1 log log2 log10"
    " log1p sqrt rsqrt reciprocal sin cos tan sinh cosh tanh asin acos atan arcsin arccos arctan"
    " erf sigmoid isnan isinf isfinite logical_not"
)
_BINARY = (
    "mul multiply maximum minimum fmax fmin atan2 arctan2 logaddexp eq ne not_equal lt less le"
    " less_equal gt greater ge greater_equal logical_and logical_or logical_xor"
)
_OVER = ["x.{f}()", "x.{f}(1)", "torch.{f}(input=x, dim=0, keepdim=True)"]
_MOMENTS = [
    "torch.{f}(x)",
    "torch.{f}(x, False)",
    "torch.{f}(x, 1)",
    "torch.{f}(x, dim=0, keepdim=True, correction=0)",
]
_ORDERS = ["0", "0.5", "1", "2", "3", "-1", "inf", "-inf"]

_GROUPS = {
    # Elementwise
    _UNARY: ["torch.{f}(input=x)"],
    "square": ["(k > 0).square()"],
    "sign": ["k.sign()", "(k > 0).sign()"],
    _BINARY: ["torch.{f}(x, other=y)"],
    "add sub subtract": ["x.{f}(y)", "torch.{f}(x, y[0], alpha=3)", "k.{f}(m, alpha=2)"],
    "true_divide floor_divide remainder fmod": ["x.{f}(y)", "x.{f}(-0.75)", "k.{f}(-m)"],
    "true_divide": ["2 / x", "k / x", "x / y[0, 0]"],
    "div divide": [
        "x.{f}(y)",
        "x.{f}(y, rounding_mode='floor')",
        "x.{f}(y, rounding_mode='trunc')",
        "k.{f}(m, rounding_mode='trunc')",
    ],
    "pow": [
        "x.pow(exponent=y)",
        "x**0",
        "x**0.0",
        "x**1.0",
        "x**2",
        "x**0.5",
        "x**-0.5",
        "2**x",
        "0**x",
    ],
    "bitwise_not": ["~k"],
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift": ["k.{f}(m)"],
    "lerp": ["x.lerp(y, 0.25)", "x.lerp(end=y, weight=z)"],
    "addcmul": ["x.addcmul(y, z, value=2)", "k.addcmul(k, m, value=2)"],
    "clamp clip": ["x.{f}(min=0)", "x.{f}(max=1)", "x.{f}(-1, 1)", "x.{f}(1, -1)", "x.{f}(y, z)"],
    "clamp": ["x.clamp(min=y)", "x.clamp(max=y)", "k.clamp(-1, 1)", "k.clamp(min=0.5)"],
    "clamp_min clamp_max": ["x.{f}(0)", "x.{f}(y)"],
    "where": ["torch.where(k > 0, x, y)", "torch.where(k > 0, input=x, other=2)"],
    "Tensor.where": ["x.where(k > 0, y)"],
    "masked_fill": ["x.masked_fill(k > 0, 2)", "x.masked_fill(k > 0, y[0, 0])"],
    "nan_to_num": ["x.nan_to_num()", "x.nan_to_num(1, posinf=2, neginf=0)"],
    "relu silu leaky_relu": ["F.{f}(x)", "F.{f}(x * 1, inplace=True)"],
    "leaky_relu": ["F.leaky_relu(x, negative_slope=2)"],
    "gelu": ["F.gelu(x)", "F.gelu(x, approximate='tanh')"],
    "softplus": ["F.softplus(x)", "F.softplus(x, beta=2, threshold=1)"],
    "logsigmoid": ["F.logsigmoid(x)"],
    "log_sigmoid": ["UNPATCHED[0](x)"],
    "dropout": ["F.dropout(x, training=False)", "torch.dropout(x, 0.0, train=True)"],
    "broadcast_tensors": ["torch.broadcast_tensors(x[:, :1], y[0])"],
    # Reductions
    "sum nansum prod mean amax amin argmax argmin any all max min": _OVER,
    "sum prod": ["k.{f}(1)", "(k * 0.75).{f}(0, dtype=torch.int32)"],
    "any all": ["m.byte().{f}(1)", "x.{f}(dim=())"],
    "max min": ["torch.{f}(x, other=y)", "x[0, 0].{f}(0)"],
    "count_nonzero": ["x.count_nonzero()", "x.count_nonzero(dim=1)"],
    "logsumexp": ["x.logsumexp(dim=1, keepdim=True)", "k.logsumexp(0)"],
    "aminmax": ["x.aminmax()", "x.aminmax(dim=1, keepdim=True)"],
    "var std var_mean std_mean": _MOMENTS,
    "cumsum cumprod": ["x.{f}(dim=1)", "k.{f}(0)", "x[0, 0].{f}(0)"],
    "softmax log_softmax": [
        "x.{f}(dim=0)",
        "F.{f}(x)",
        "torch.{f}(x, 1, torch.float32)",
        "F.{f}(x, 1, 3, torch.float32)",
    ],
    "norm": ["x.norm()", *(f"x.norm(p={p}, dim=1)" for p in _ORDERS)],
    "linalg_vector_norm": ["torch.linalg.vector_norm(x, ord=1, dim=(0, 1), keepdim=True)"],
    "linalg_norm": ["torch.linalg.norm(x)", "torch.linalg.norm(x, ord=inf, dim=1)"],
    "normalize": ["F.normalize(x)", "F.normalize(x, p=1, dim=0, eps=1.0)"],
    "rms_norm": ["F.rms_norm(x, x.shape[1:], y[0], 1e-3)", "F.rms_norm(x, x.shape)"],
    "layer_norm": ["F.layer_norm(x, x.shape[1:], y[0], z[0])", "torch.layer_norm(x, x.shape)"],
    "sort argsort": ["x.{f}(dim=0, stable=True)", "x.{f}(descending=True, stable=True)"],
    # PyTorch does not say which of equal elements `topk` takes.
    "topk": ["(x[0, :3] + j / 7).topk(2).values", "x.detach().topk(2, 0, False).values"],
    "searchsorted": [
        "torch.searchsorted(k[0].sort().values, k, side='right')",
        "torch.searchsorted(k[0].sort().values, 0.5, out_int32=True)",
    ],
    "bucketize": ["torch.bucketize(k, k[0].sort().values, right=True)"],
    "bincount": ["torch.bincount(i, minlength=4)"],
    # Indexing
    "__getitem__": ["x[i]", "x[1:, ::2]", "x[i, j]", "x[:, i - 3]"],
    "__setitem__": ["assigned(x, j, y[:3])", "assigned(x, k > 0, 2)", "assigned(x, 1, y[0])"],
    "select": ["x.select(dim=1, index=-1)"],
    "narrow": ["x.narrow(dim=1, start=-3, length=2)"],
    "unbind": ["x[:2].unbind(dim=0)"],
    "split": ["x[:3].split(split_size=2)", "torch.split(tensor=x[:3], split_size_or_sections=1)"],
    "split_with_sizes": ["x[:3].split_with_sizes(split_sizes=[1, 2], dim=0)"],
    "chunk": ["x[:, :3].chunk(2, dim=1)"],
    "index_select": ["x.index_select(dim=0, index=i)"],
    "embedding": ["F.embedding(i, x)", "F.embedding(i, x, 1)", "F.embedding(i, x[:3], -1)"],
    "gather": ["x.gather(dim=0, index=m % 3, sparse_grad=False)"],
    "scatter": ["x.scatter(dim=1, index=j[None], src=y[:1, :3])", "x.scatter(0, m % 3, value=2)"],
    "scatter_add": ["x.scatter_add(dim=0, index=m % 3, src=y)"],
    "scatter_reduce": [
        *(
            f"x.scatter_reduce(0, m % 3, y, '{how}', include_self={own})"
            for how in ("sum", "mean", "amax", "amin")
            for own in (True, False)
        ),
        "k.scatter_reduce(0, m % 3, m, 'prod')",
    ],
    "index_add": ["x.index_add(dim=0, index=i, source=y[:3], alpha=2)"],
    "index_copy": ["x.index_copy(dim=0, index=j, source=y[:3])"],
    "index_fill": ["x.index_fill(dim=0, index=i, value=2)", "x.index_fill(0, i, y[0, 0])"],
    "index_put": ["x.index_put((j,), y[0])", "x.index_put((i, i), y[0, :3], accumulate=True)"],
    # Joining
    "cat concat concatenate stack": ["torch.{f}([x, y], dim=1)"],
    "pad": [
        "F.pad(x, (1, 2, -1, 0), value=3)",
        *(f"F.pad(x, (2, 1), mode='{mode}')" for mode in ("reflect", "replicate", "circular")),
    ],
    "repeat": ["x.repeat(2, 1, 2)", "x.repeat(repeats=(1, 2))"],
    "tile": ["torch.tile(x, dims=(2,))"],
    "repeat_interleave": [
        "x.repeat_interleave(2, dim=1)",
        "x[:3].repeat_interleave(j, 0, output_size=3)",
    ],
    "flip": ["x.flip(dims=(1,))", "x.flip(())"],
    "roll": ["x.roll(1)", "x.roll(shifts=(1, -2), dims=(0, 1))", "x.roll(1, ())"],
    "tril triu": ["x.{f}(diagonal=1)"],
    "diff": ["x.diff(dim=0, prepend=y[:1])", "x.diff(2)", "x.diff(0, 1, y)"],
    "one_hot": ["F.one_hot(i, num_classes=3)"],
    # Products
    "matmul": ["x @ y.T", "torch.matmul(x, other=y[0])"],
    "mm": ["torch.mm(x, mat2=y.T)"],
    "bmm": ["torch.bmm(x[None], mat2=y.T[None])"],
    "mv": ["torch.mv(x, vec=y[0])"],
    "dot": ["torch.dot(x[0], tensor=y[0])"],
    "outer": ["torch.outer(x[0], vec2=y[0])"],
    "addmm": ["torch.addmm(z[0], x.T, y, beta=2, alpha=3)", "torch.addmm(z[0], x.T, y, beta=0)"],
    "baddbmm": ["torch.baddbmm(z[0], batch1=x.T[None], batch2=y[None])"],
    "linear": ["F.linear(x, y, bias=z[:, 0])"],
    "einsum": ["torch.einsum('ij,kj', x, y)", "torch.einsum('ij,ij->...i', x, y)"],
    "conv1d": ["F.conv1d(x[None], y[None, :, :2], z[0, :1], stride=2, padding=1, dilation=2)"],
    "conv2d": ["F.conv2d(x[None, None], y[None, None, :2, :2], stride=(1, 2))"],
    "conv3d": ["F.conv3d(x[None, None, None], y[None, None, None, :2, :2])"],
    "convolution": [
        "torch.convolution(x[None], y[None, :, :2], None, (2,), (1,), (1,), False, (0,), 1)"
    ],
    "convolution_backward": [
        "torch.nn.grad.conv1d_input(x[None].shape, y[None, :, :3], z[None, :1], padding=1)"
    ],
    # Views
    "view": ["x.view(size=(-1,))", "k.view(dtype=torch.int32)"],
    "reshape": ["x.T.reshape(shape=(-1,))"],
    "view_as reshape_as": ["x.{f}(other=y.T)"],
    "flatten ravel t contiguous clone detach cpu resolve_conj": ["x.{f}()"],
    "unflatten": ["x.unflatten(1, (1, -1))"],
    "unsqueeze squeeze": ["x[:1].{f}(dim=0)"],
    "permute": ["x.permute(dims=(1, 0))"],
    "transpose swapdims": ["x.{f}(dim0=0, dim1=1)"],
    "swapaxes": ["x.swapaxes(axis0=0, axis1=1)"],
    "movedim moveaxis": ["x.{f}(0, 1)", "x[None].{f}(source=(0, 1), destination=(2, 0))"],
    "expand broadcast_to": ["x[0].{f}(size=y.shape)"],
    "expand_as": ["x[0].expand_as(other=y)"],
    "meshgrid": ["torch.meshgrid(x[0], y[:, 0], indexing='xy')"],
    "diagonal": ["x.diagonal(offset=1)"],
    "as_strided": ["x.as_strided((2, 3), (1, 1), storage_offset=1)"],
    "view_as_real": ["torch.view_as_real(COMPLEX[:3] * j)"],
    "view_as_complex": ["torch.view_as_real(torch.{f}(torch.stack([x, y], -1).float()) * 1j)"],
    "real imag": ["torch.{f}(COMPLEX[:3] * j)"],
    # Allocation. What `empty` gives is filled first.
    "empty": ["torch.empty(size=x.shape).fill_(1)"],
    "new_empty": ["x.new_empty(size=x.shape).fill_(1)"],
    "empty_like": ["torch.empty_like(input=x).fill_(1)"],
    "empty_strided": ["torch.empty_strided(x.shape, (1, len(x))).fill_(1)"],
    "zeros ones": ["torch.{f}(size=x.shape, dtype=torch.int8)"],
    "new_zeros new_ones": ["x.{f}(2, 3)"],
    "zeros_like ones_like": ["torch.{f}(x, dtype=torch.bool)"],
    "full": ["torch.full(x.shape, fill_value=2)"],
    "new_full": ["k.new_full((2,), 2.5)"],
    "full_like": ["torch.full_like(input=x, fill_value=2)"],
    "fill": ["x.clone().fill_(y[0, 0])"],
    "zero": ["x.clone().zero_()"],
    "copy": ["x.clone().copy_(y[0])", "x.clone().copy_(other=k)"],
    "arange": ["torch.arange(1, len(x), step=2)", "torch.arange(start=0, end=1, step=0.25)"],
    "linspace": ["torch.linspace(-1, 2, steps=len(x))"],
    "eye": ["torch.eye(n=len(x), m=2)"],
    "as_tensor": ["torch.as_tensor(data=x)"],
    "asarray": ["torch.asarray(obj=k)"],
    "tensor": ["torch.tensor(x) * y", "torch.tensor([x[0, 0], y[0, 0]]) * z[0, 0]"],
    "scalar_tensor": ["torch.scalar_tensor(s=len(x))", "torch.scalar_tensor(2, dtype=torch.int8)"],
    "new_tensor": ["x.new_tensor(y) * z", "x.new_tensor([1, 2])"],
    "to": ["k.to(x)", "k.to(float)", "(x.to(x.dtype, False, True).mul_(2), x * 1)"],
    "type": ["k.type(dtype=torch.float16)"],
    "type_as": ["k.type_as(other=x)"],
    "float double half bfloat16 long int short char byte bool": ["m.{f}()"],
    "cuda": ["x.cuda()"],
    # Queries
    "dim ndimension numel nelement element_size is_floating_point is_complex is_conj": ["x.{f}()"],
    "storage_offset is_contiguous": ["x[1:].{f}()"],
    "size stride": ["x.{f}(dim=0)"],
    "get_device": ["x.get_device() < 1"],
    "data_ptr": ["x.data_ptr() % 8"],
    "result_type": ["k.to(torch.result_type(tensor=k, other=1.5))"],
    "equal": ["torch.equal(k, k)", "torch.equal(x, y)"],
    "item": ["x * y[0, 0].item()"],
    "tolist": ["x * y[0, :2].tolist()[1]"],
    "requires_grad_": ["x.detach().requires_grad_().detach() * y"],
    "retain_grad": ["(x.retain_grad(), x * 2)[1]"],
    "__bool__": ["x if torch.ones(1) else y"],
    "_check": ["(torch._check(len(x) > 1), x * 2)[1]"],
}

CALLS = [
    (name, text.format(f=name))
    for names, texts in _GROUPS.items()
    for name in names.split()
    for text in texts
]
