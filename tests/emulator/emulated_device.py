"""The Python half of the emulator: CUDA-only kernels, `torch.cuda`, and the counters. Only the server imports it."""

import contextlib
import ctypes
import re
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from types import SimpleNamespace

import bitsandbytes  # noqa: F401  (it and Dynamo look for a real driver as they are imported)
import torch
import torch._dynamo


@dataclass
class Card:
    capability: tuple[int, int]
    built_with_flash: bool = True
    has_efficient: bool = True
    is_apples: bool = False
    memory: int = 6 * 2**30

    @property
    def has_flash(self):
        return self.built_with_flash and self.capability >= (8, 0)


CARDS = {"RTX 3060": Card((8, 6)), "T4": Card((7, 5)), "Windows": Card((8, 6), built_with_flash=False)}
# Other makers' devices are still called `cuda`, but lack kernels. AMD's is one for which torch has no fused attention.
CARDS["AMD"] = Card((8, 6), built_with_flash=False, has_efficient=False)
CARDS["Intel"] = Card((8, 6), has_efficient=False)
CARDS["Apple"] = Card((8, 6), built_with_flash=False, has_efficient=False, is_apples=True)
card = CARDS["RTX 3060"]
_aten, _kernels = torch.ops.aten, torch.library.Library("aten", "IMPL")
_backend = None
unfused_attention = []  # the queries' shape in each call for which CUDA would have kept all scores


def counter(name):
    """Has a `value`, in bytes: live, peak and limit on the device; pinned and pin_limit on the host."""
    return ctypes.c_int64.in_dll(_backend, f"emu_{name}")


def counts():
    """Since the last call: the calls of each operation, as "aten::mm", and of copies, as "up blocking calls".

    Copies go "up" or "down", are "blocking" or "async", and have "calls" and "bytes".
    """
    lines = (line.split("\t") for line in _backend.emu_notes().decode().splitlines())
    return Counter({name: int(count) for name, count in lines})


def allocations():
    """Pairs of an id and its bytes, which are negative for a release, since `counter("tracing").value = 1`."""
    return [tuple(map(int, line.split())) for line in _backend.emu_trace().decode().splitlines()]


def install(library):
    global _backend
    _backend = ctypes.CDLL(library)
    _backend.emu_notes.restype = _backend.emu_trace.restype = ctypes.c_char_p
    _backend.emu_pin.argtypes, _backend.emu_unpin.argtypes = [ctypes.c_void_p, ctypes.c_size_t], [ctypes.c_void_p]
    _register_kernels()
    _replace_torch_cuda()


def use_card(name):
    global card
    card = CARDS[name]
    if card.is_apples:
        from common.freezing import copies
        from common.model import lean_ops

        copies._WITHOUT_STREAMS, lean_ops._FUSED_NORM_DEVICES, torch.cuda.Event = ("cuda",), (), None
        counter("pin_limit").value = 0
        for missing in ("fp64", *_not_on_mps()):
            _backend.emu_take_away(missing.encode())


def _not_on_mps():
    """The operations to which torch's own table gives a kernel for CUDA, but none for Apple's GPUs."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = re.findall(r"^- func: (\w+)(.*(?:\n  .*)*)", table, re.MULTILINE)
    on_cuda, on_mps = (
        {name for name, entry in entries if re.search(rf"^    .*\b({keys})\b.*:", entry, re.MULTILINE)}
        for keys in ("CUDA", r"MPS|Composite\w+")
    )
    return [f"aten::{name}" for name in on_cuda - on_mps]


def _register_kernels():
    def run_on_cpu(full_name, sparse=False):
        _backend.emu_register(*(part.encode() for part in full_name.split("::")), sparse)

    _kernels.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    _kernels.impl("histc", _histogram, "CUDA")
    # As CPU kernels, so that their temporaries do not count as the device's.
    _kernels.impl("_flash_attention_forward", _flash, "CPU")
    _kernels.impl("_flash_attention_backward", _flash_backward, "CPU")
    _kernels.impl("_fused_rms_norm_backward", _rms_norm_backward, "CPU")
    _kernels.impl("addmm.dtype_out", _product_in_fp32, "CPU")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    also = {f"aten::{name}" for name in ("copy_", "_fused_rms_norm", "_convolution", "convolution_backward")}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            if (has(name, "CPU") or name in also or name == "aten::_grouped_mm") and not has(name, "CUDA"):
                run_on_cpu(name)
            if has(name, "SparseCPU"):
                run_on_cpu(name, sparse=True)
        elif name.startswith("bitsandbytes::"):
            run_on_cpu(name)
    _kernels.impl("record_stream", lambda *_: None, "CUDA")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The CPU's fused kernel stands in for the flash and memory-efficient ones, wherever CUDA would take either."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    call = SimpleNamespace(query=query, key=key, value=value, attn_mask=attn_mask)
    fused = query.ndim == 4 and (_takes_flash(call) or _takes_efficient(call))
    if fused and attn_mask is not None and not any(stride % 8 for stride in attn_mask.stride()[:-1]):
        assert attn_mask.storage_offset() % 8 == 0, "CUDA error: misaligned address"  # torch copies only by the strides
    if not fused:
        unfused_attention.append(query.shape)
    cpu_cannot = dropout_p or query.shape[-1] != value.shape[-1] or (attn_mask is not None and attn_mask.requires_grad)
    if cpu_cannot or not fused:
        return _aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    return _aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def _takes_flash(call):
    in_16_bits, size = call.query.dtype != torch.float32, call.query.shape[-1]
    return card.has_flash and in_16_bits and call.attn_mask is None and call.value.shape[-1] == size <= 256


def _takes_efficient(call):
    has_dtype = call.query.dtype != torch.bfloat16 or card.capability >= (8, 0)
    aligned = all(states.shape[-1] * states.itemsize % 16 == 0 for states in (call.query, call.value))
    return card.has_efficient and has_dtype and aligned and call.query.shape[1] == call.key.shape[1]


def _rows(bounds, *tensors):
    return zip(*(t.transpose(0, 1)[None].split(bounds.diff().tolist(), dim=2) for t in tensors), strict=True)


def _flash_options(query, causal, scale=None, window_size_left=None, **_):
    """For the CPU's kernel on one row."""
    if window_size_left is None or window_size_left < 0:
        return {"dropout_p": 0.0, "is_causal": causal, "scale": scale}
    visible = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril().triu(-window_size_left)
    mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, -torch.inf)
    return {"dropout_p": 0.0, "is_causal": False, "attn_mask": mask, "scale": scale}


def _flash(query, key, value, bounds, key_bounds, longest, longest_key, dropout, causal, debug, **options):
    if not card.has_flash:
        raise RuntimeError("There is no flash attention for this card or build.")
    assert bounds.dtype == torch.int32 and query.dtype != torch.float32 and not dropout
    output, lse = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    for *row, row_output, row_lse in _rows(bounds, query, key, value, output, lse.T):
        results = _aten._scaled_dot_product_flash_attention_for_cpu(*row, **_flash_options(row[0], causal, **options))
        row_output.copy_(results[0])
        row_lse.copy_(results[1])
    return output, lse, *(query.new_empty(0) for _ in range(3))


def _flash_backward(gradient, query, key, value, output, lse, bounds, _, __, ___, dropout, causal, *rng, **options):
    gradients = tuple(map(torch.empty_like, (query, key, value)))
    for row in _rows(bounds, gradient, query, key, value, output, lse.T, *gradients):
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        for target, result in zip(
            row[6:], backward(*row[:6], **_flash_options(row[1], causal, **options)), strict=True
        ):
            target.copy_(result)
    return gradients


def _rms_norm_backward(gradient, states, shape, inverse_rms, weight, wanted):
    unit, scaled = states.float() * inverse_rms, gradient.float() * (1 if weight is None else weight)
    of_states = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse_rms
    of_weight = (gradient * unit).flatten(0, -2).sum(0)
    return of_states.to(states.dtype), of_weight.to(states.dtype if weight is None else weight.dtype)


def _product_in_fp32(total, left, right, out_dtype, *, out, **factors):
    return out.copy_(torch.addmm(total.to(out_dtype), left.to(out_dtype), right.to(out_dtype), **factors))


def _histogram(values, bins=100, min=0, max=0):
    """CUDA's also counts integers."""
    return values.cpu().float().histc(bins, min, max).to(values)


def _nothing(*_, **__):
    pass


def _returning(value):
    return lambda *_, **__: value()


class _Finished:
    """A stream or an event. Everything here finishes at once."""

    __init__ = wait_stream = wait_event = record = synchronize = wait = _nothing

    def record_event(self, event=None):
        return event or _Finished()

    def query(self):
        return True


def _properties():
    major, minor = card.capability
    return SimpleNamespace(name="Emulated", total_memory=card.memory, major=major, minor=minor)


def _replace_torch_cuda():
    live, peak, limit = counter("live"), counter("peak"), counter("limit")
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: _backend.emu_pin(address, size),
        cudaHostUnregister=_backend.emu_unpin,
    )
    vars(torch.backends.cuda).update(
        is_flash_attention_available=lambda: card.built_with_flash,
        can_use_flash_attention=_takes_flash,
        can_use_efficient_attention=_takes_efficient,
    )
    do_nothing = ["_lazy_init", "init", "set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all"]
    vars(torch.cuda).update(
        dict.fromkeys(do_nothing, _nothing),
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        cudart=lambda: runtime,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _exchange_device=lambda _: 0,
        _maybe_exchange_device=lambda _: 0,
        Stream=_Finished,
        Event=_Finished,
        current_stream=_Finished,
        stream=lambda _: contextlib.nullcontext(),
        get_device_capability=_returning(lambda: card.capability),
        get_device_name=_returning(lambda: "Emulated"),
        get_device_properties=_returning(_properties),
        is_bf16_supported=lambda including_emulation=True: including_emulation or card.capability >= (8, 0),
        memory_reserved=_returning(lambda: live.value),
        memory_allocated=_returning(lambda: live.value),
        max_memory_allocated=_returning(lambda: peak.value),
        reset_peak_memory_stats=_returning(lambda: setattr(peak, "value", live.value)),
        mem_get_info=_returning(lambda: (card.memory - live.value, card.memory)),
        set_per_process_memory_fraction=lambda share, *_: setattr(limit, "value", int(share * card.memory)),
        # The device draws from the host's default generator.
        get_rng_state=_returning(torch.get_rng_state),
        get_rng_state_all=lambda: [torch.get_rng_state()],
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        set_rng_state_all=lambda states: torch.set_rng_state(states[0]),
    )
    vars(torch.cuda.random).update(get_rng_state=torch.cuda.get_rng_state, set_rng_state=torch.cuda.set_rng_state)
