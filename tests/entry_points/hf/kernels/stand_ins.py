"""Liger Kernel 0.8.7 and flash-attn 2.8 on a CPU: their signatures, and their habit of writing over their inputs."""

import sys
from collections import Counter
from types import SimpleNamespace

import torch
import torch.nn.functional as F

calls = Counter()


def _gradients(function, inputs, slopes):
    with torch.enable_grad():
        leaves = [each.detach().float().requires_grad_() for each in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, slopes.float())
    return [gradient.to(each.dtype) for gradient, each in zip(found, inputs, strict=True)]


class LigerRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, X, W, eps, offset=0.0, casting_mode="llama", in_place=True, row_mode=None):
        calls["norm"] += 1
        assert casting_mode in ("llama", "gemma", "none")
        ctx.function = lambda x, w: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + w)
        ctx.in_place = in_place
        ctx.save_for_backward(X, W)
        return ctx.function(X.float(), W.float()).to(X.dtype)

    @staticmethod
    def backward(ctx, dY):
        dX, dW = _gradients(ctx.function, ctx.saved_tensors, dY)
        return dY.data.copy_(dX) if ctx.in_place else dX, dW, None, None, None, None, None


def _gated(activation):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            calls["gate"] += 1
            ctx.save_for_backward(a.contiguous(), b.contiguous())
            return (activation(a.float()) * b).to(a.dtype)

        @staticmethod
        def backward(ctx, dc):
            saved = ctx.saved_tensors
            gradients = _gradients(lambda a, b: activation(a) * b, saved, dc)
            return tuple(each.data.copy_(gradient) for each, gradient in zip(saved, gradients, strict=True))

    return Product


def _turn(heads, cos, sin, half):
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(heads.dtype)


class LigerStridedRopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin, rotary_dim=None, seq_dim=0):
        calls["rotary"] += 1
        assert (seq_dim, cos.dim(), len(cos)) == (1, 2, q.shape[1])
        ctx.save_for_backward(cos, sin)
        ctx.half = rotary_dim // 2
        return _turn(q, cos, sin, ctx.half), _turn(k, cos, sin, ctx.half)

    @staticmethod
    def backward(ctx, dq, dk):
        cos, sin = ctx.saved_tensors
        return _turn(dq, cos, -sin, ctx.half), _turn(dk, cos, -sin, ctx.half), None, None, None, None


class _CrossEntropyKernel:
    def __getitem__(self, grid):
        def launch(
            X_ptr, X_stride, Y_ptr, Y_stride, weight_ptr, loss_ptr, z_loss_ptr, loss_stride, token_accuracy_ptr,
            token_accuracy_stride, predicted_tokens_ptr, predicted_tokens_stride, n_cols, n_non_ignore,
            sum_non_ignore_weight, weight_sum, ignore_index, lse_square_scale, label_smoothing, reduction, softcap,
            RETURN_Z_LOSS, RETURN_TOKEN_ACCURACY, RETURN_PREDICTED_TOKENS, BLOCK_SIZE, HAS_WEIGHT, HAS_SOFTCAPPING,
            HAS_GRADIENTS, num_warps,
        ):  # fmt: skip
            def losses(logits):
                logits = (logits / softcap).tanh() * softcap if HAS_SOFTCAPPING else logits
                return F.cross_entropy(logits, Y_ptr, reduction="none", label_smoothing=label_smoothing)

            calls["loss"] += 1
            assert (*grid, n_cols, X_stride, reduction) == (*X_ptr.shape, X_ptr.stride(0), "sum")
            assert BLOCK_SIZE.bit_count() == 1
            loss_ptr.copy_(losses(X_ptr.float()))
            X_ptr.copy_(_gradients(losses, [X_ptr], torch.ones(grid))[0])

        return launch


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    calls["attention"] += 1
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    lengths, contexts = cu_seqlens_q.diff().tolist(), []
    assert max_seqlen_q == max_seqlen_k == max(lengths)
    left, right = (max_seqlen_k if reach < 0 else reach for reach in window_size)
    # The kernel holds the share that it keeps in fp32, and compares a random byte with it.
    kept = (1 - torch.tensor(dropout_p, dtype=torch.float32)).item()
    for query, key, value in zip(*(each.float().transpose(0, 1).split(lengths, 1) for each in (q, k, v)), strict=True):
        key, value = (each.repeat_interleave(len(query) // len(each), 0) for each in (key, value))
        scores = query @ key.mT * (softmax_scale or q.shape[-1] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        seen = torch.ones(scores.shape[1:], dtype=torch.bool).tril(0 if causal else right).triu(-left)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        contexts.append((weights * (torch.randint(256, weights.shape) <= int(kept * 255)) / kept) @ value)
    return torch.cat(contexts, 1).transpose(0, 1).to(q.dtype)


def install(monkeypatch):
    contents = {
        "flash_attn": {"flash_attn_varlen_func": flash_attn_varlen_func},
        "liger_kernel.ops.rms_norm": {"LigerRMSNormFunction": LigerRMSNormFunction},
        "liger_kernel.ops.swiglu": {"LigerSiLUMulFunction": _gated(F.silu)},
        "liger_kernel.ops.geglu": {"LigerGELUMulFunction": _gated(lambda a: F.gelu(a, approximate="tanh"))},
        "liger_kernel.ops.rope": {"LigerStridedRopeFunction": LigerStridedRopeFunction},
        "liger_kernel.ops.cross_entropy": {"liger_cross_entropy_kernel": _CrossEntropyKernel()},
    }
    for name, names in contents.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**names))
