"""The libraries that take turns. Each turns a workload and its inputs into a step to time."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import sdpa
from bench.workload import Inputs, Step, Workload

OURS, BASELINE = "sdpa", "pytorch"


class Unsupported(Exception):
    """The peer has no fused kernel for this workload."""


def _ours(workload: Workload, inputs: Inputs) -> Step:
    return workload.step(sdpa.scaled_dot_product_attention, inputs)


def _pytorch(workload: Workload, inputs: Inputs) -> Step:
    return workload.step(torch.nn.functional.scaled_dot_product_attention, inputs)


def _require_basic_forward(workload: Workload) -> None:
    if workload.training:
        raise Unsupported("no backward")
    if workload.mask or workload.dropout_p:
        raise Unsupported("not set up for masks or dropout")


@cache
def compiled_flex() -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # Every shape gets a kernel of its own.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _causal_blocks(length: int, block: int = 128) -> BlockMask:
    """What `create_block_mask` returns, without the length x length mask that it builds first."""
    count = -(-length // block)
    index = torch.arange(count, dtype=torch.int32).view(1, 1, count)
    return BlockMask.from_kv_blocks(
        kv_num_blocks=torch.ones_like(index),
        kv_indices=(index.unsqueeze(3) + index) % count,  # Each row starts with its diagonal block.
        full_kv_num_blocks=index,
        full_kv_indices=index.repeat(1, 1, count, 1),
        BLOCK_SIZE=block,
        mask_mod=lambda batch, head, row, key: key <= row,
        seq_lengths=(length, length),
    )


def _flex(workload: Workload, inputs: Inputs) -> Step:
    _require_basic_forward(workload)
    blocks = _causal_blocks(workload.rows) if workload.causal else None
    attend = compiled_flex()
    return lambda: (attend(*inputs[:3], block_mask=blocks, enable_gqa=workload.grouped),)


def _tokens(tensor: Tensor) -> numpy.ndarray:
    """(batch, heads, length, dim) as (batch, length, heads x dim)."""
    return tensor.transpose(1, 2).flatten(2).contiguous().numpy()


def _onnx_session(operator: str, feeds: dict[str, Any], outputs: list[str], **options: Any) -> Any:
    """A session of one of ONNX Runtime's own operators. A feed of None is an omitted input."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import helper

    onnxruntime.disable_telemetry_events()
    names = ["" if array is None else name for name, array in feeds.items()]
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain="com.microsoft", **options)],
        "attention",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
            if a is not None
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # Spin only in a call.
    return onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )


def _onnxruntime(workload: Workload, inputs: Inputs) -> Step:
    """MultiHeadAttention has the flash kernel for full attention, GroupQueryAttention for causal.

    The second also appends to a cache in place, so it decodes.
    """
    _require_basic_forward(workload)
    query, key, value = inputs[:3]
    if workload.dtype == "bfloat16":
        raise Unsupported("no bfloat16")
    out = torch.empty_like(query)
    outputs = {"out": _tokens(out)}
    feeds: dict[str, Any] = {
        "query": _tokens(query),
        "key": _tokens(key[:, :, -workload.rows :]),
        "value": _tokens(value[:, :, -workload.rows :]),
    }
    operator, options = "MultiHeadAttention", {"num_heads": workload.heads}
    if workload.causal or workload.cached or workload.dtype == "float16":
        operator = "GroupQueryAttention"
        options["kv_num_heads"] = workload.kv_heads
        if not (workload.causal or workload.cached):
            options["causal"] = 0
        caches = [t.numpy() if workload.cached else None for t in (key, value)]
        feeds |= {
            "past_key": caches[0],
            "past_value": caches[1],
            "last_positions": numpy.full(workload.batch, workload.keys - 1, numpy.int32),
            "total_length": numpy.array([workload.keys], numpy.int32),
        }
        for name, past in zip(("present_key", "present_value"), caches, strict=True):
            outputs[name] = numpy.empty(key.shape, workload.dtype) if past is None else past

    session = _onnx_session(operator, feeds, list(outputs), **options)
    binding = session.io_binding()
    for name, array in feeds.items():
        if array is not None:
            binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run(keep_alive: object = (feeds, outputs)) -> tuple[Tensor]:
        session.run_with_iobinding(binding)
        return (out,)

    return run


def _openvino(workload: Workload, inputs: Inputs) -> Step:
    """ScaledDotProductAttention with static shapes, which fuses best.

    It takes no strides, so it gets its inputs already copied into heads-first order.
    """
    _require_basic_forward(workload)
    if workload.cached:
        raise Unsupported("decodes only in a stateful model")
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino
    from openvino import opset13

    core, types = openvino.Core(), openvino.Type
    element = {"float32": types.f32, "bfloat16": types.bf16, "float16": types.f16}[workload.dtype]
    # Left to itself it computes in bfloat16 where it can, whatever the inputs are.
    has_float16 = "FP16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precision = types.f32 if element == types.f16 and not has_float16 else element
    tensors = [tensor.contiguous() for tensor in inputs[:3]]
    out = torch.empty_like(tensors[0])
    parameters = [opset13.parameter(list(tensor.shape), element) for tensor in tensors]
    node = opset13.scaled_dot_product_attention(*parameters, causal=workload.causal)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,  # No other peer pins its threads.
    }
    model = core.compile_model(openvino.Model([node], parameters), "CPU", settings)
    request = model.create_infer_request()
    for port, tensor in zip([*model.inputs, model.output()], [*tensors, out], strict=True):
        memory = tensor.view(torch.float16) if tensor.itemsize == 2 else tensor  # NumPy lacks bf16.
        request.set_tensor(port, openvino.Tensor(memory.numpy(), list(tensor.shape), element))

    def run(keep_alive: object = tensors) -> tuple[Tensor]:
        request.infer(share_outputs=True)
        return (out,)

    return run


class Peer(NamedTuple):
    label: str
    prepare: Callable[[Workload, Inputs], Step]
    packages: tuple[str, ...] = ()
    compiles: bool = False  # In its first call at each shape.


PEERS = {
    OURS: Peer("sdpa", _ours),
    BASELINE: Peer("PyTorch", _pytorch),
    "flex": Peer("FlexAttention", _flex, compiles=True),
    "onnxruntime": Peer("ONNX Runtime", _onnxruntime, ("onnxruntime", "onnx")),
    "openvino": Peer("OpenVINO", _openvino, ("openvino",)),
}


def installed() -> list[str]:
    return [
        name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.packages))
    ]


def versions(names: list[str]) -> dict[str, str]:
    packages = [PEERS[name].packages[0] for name in names if PEERS[name].packages]
    return {package: importlib.metadata.version(package) for package in ["torch", *packages]}
