"""Stand-ins for the operators, and forms of operators, that torch has only for CUDA."""

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL", "CUDA")


def _addmm_into_wider(base, left, right, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(base, left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha, out=out)


def _widening(softmax):
    """Under autocast, CUDA's softmax takes half values and gives fp32 ones."""

    def forward(values, dim, half_to_float):
        values = values.float() if half_to_float else values
        return softmax(values, dim, False, out=values.new_empty(values.shape))

    return forward


def _narrowing(softmax_backward, out_name):
    def backward(grad, output, dim, input_dtype):
        out = {out_name: output.new_empty(output.shape)}
        return softmax_backward(grad, output, dim, output.dtype, **out).to(input_dtype)

    return backward


def install():
    _library.impl("addmm.dtype_out", _addmm_into_wider)
    _library.impl("_softmax", _widening(aten._softmax.out))
    _library.impl("_log_softmax", _widening(aten._log_softmax.out))
    _library.impl("_softmax_backward_data", _narrowing(aten._softmax_backward_data.out, "grad_input"))
    _library.impl("_log_softmax_backward_data", _narrowing(aten._log_softmax_backward_data.out, "out"))
