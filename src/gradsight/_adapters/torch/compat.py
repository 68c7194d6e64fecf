"""Every use of PyTorch's private names."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame
from torch.utils import _python_dispatch, _pytree, checkpoint

from gradsight._capture.patches import Patches
from gradsight._core.identity import OwnReference
from gradsight._core.source import live_frames, locals_of

F = TypeVar("F", bound=Callable[..., Any])

_FrameAction = getattr(eval_frame, "_FrameAction", None)  # from 2.7
# All optimizers share this function, which runs their hooks around the step.
STEP_WITH_HOOKS = torch.optim.Optimizer.profile_hook_step(lambda: None)
torch.nn.Module._compiled_call_impl  # noqa: B018  # without it, no module would be seen

# The attribute that a module calls in place of `_call_impl`, if it is not None. Unlike a hook it is
# neither saved with the module nor seen by the compiler, and it leaves the fast paths open.
DETOUR = "_compiled_call_impl"
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def call_module(module: Any, args: Any, kwargs: Any) -> Any:
    return (vars(module).get(DETOUR) or module._call_impl)(*args, **kwargs)


def is_calling(frame: Any) -> bool:
    """Whether this is the frame of `Module.__call__`, which reads `DETOUR`."""
    return frame.f_code is torch.nn.Module._wrapped_call_impl.__code__


def step_frame() -> Any:
    """The frame of the innermost `optimizer.step` under way."""
    return next(frame for frame in live_frames() if frame.f_code is STEP_WITH_HOOKS.__code__)


def uncompiled(function: F) -> F:
    """Keep the compiler out of our own code, when compiled code calls it after a graph break."""
    if _FrameAction:
        strategy = eval_frame._FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    @functools.wraps(function)
    def with_compiler_off(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        callback = eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            eval_frame.set_eval_frame(callback)

    skip_frame(with_compiler_off)
    return cast(F, with_compiler_off)


def skip_frame(function: F) -> F:
    """Keep the compiler out of this function alone. What it calls is compiled as without us."""
    if _FrameAction:
        strategy = eval_frame._FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        eval_frame.skip_code(function.__code__)
    return function


def run_by_compiler(function: F) -> F:
    """Have the compiler call this function while it traces, and leave it out of the graph."""
    vars(function)["_dynamo_marked_constant"] = True  # the public way imports the whole compiler
    return function


compiler_callback = eval_frame.get_eval_frame_callback  # None or False outside compiled code


def has_compiled() -> bool:
    """Whether torch.compile has made any graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters["stats"].get("unique_graphs"))


def is_compiled(module: Any) -> bool:
    own = vars(module)
    is_decorated = hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
    return is_decorated or own.get(DETOUR) is not None or "_orig_mod" in own.get("_modules", ())


is_in_transform = torch._C._are_functorch_transforms_active


def without_modes() -> AbstractContextManager[object]:
    """Turn dispatch modes off. Selective checkpointing counts ops, and must not see ours."""
    if torch._C._len_torch_dispatch_stack():
        return _python_dispatch._disable_current_modes()
    return _NOTHING


_NOTHING = nullcontext()
without_autocast = torch._C._DisableAutocast


def allow_swapping(patches: Patches) -> None:
    """Hide our weak references from `swap_tensors`, which refuses any. Ours survive a swap."""

    def of_the_program(thing: Any) -> list[Any]:
        return [each for each in weakref.getweakrefs(thing) if type(each) is not OwnReference]

    stand_in = SimpleNamespace(**vars(weakref) | {"getweakrefs": of_the_program})
    patches.replace(torch.utils, "weakref", stand_in)


def has_own_memory(tensor: Any) -> bool:
    """A wrapper subclass or a lazy zero has none, and DLPack would hand out a stray pointer."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (is_wrapper or tensor._is_zerotensor())


def is_plain_memory(tensor: Any) -> bool:
    return not (tensor.is_sparse or tensor.is_neg() or tensor._is_zerotensor())


def members_of(module: Any) -> tuple[Iterable[Any], Iterable[Any]]:
    """Its own parameters and its children, either of which may be None, at a tenth of the cost."""
    return module._parameters.values(), module._modules.values()


def is_fully_sharded(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def shared_with_replicas(module: Any) -> Any:
    """A replica is a shallow copy of its module, and so has this same object."""
    return vars(module).get("_forward_hooks")


def running_pipeline() -> Any | None:
    """The pipeline schedule that is taking a step on this thread."""
    schedules = sys.modules.get("torch.distributed.pipelining.schedules")
    if schedules is None:
        return None
    own = (frame for frame in live_frames() if frame.f_globals is vars(schedules))
    callers = (locals_of(frame).get("self") for frame in own)
    return next((x for x in callers if isinstance(x, schedules._PipelineSchedule)), None)


def pipeline_divisor(schedule: Any) -> int:
    """What a schedule divides the gradients by, after its last micro-batch. That began in 2.7."""
    return schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1


def pipeline_stage(schedule: Any) -> int:
    return (schedule._stages[0] if hasattr(schedule, "_stages") else schedule._stage).stage_index


def own_weight(module: Any) -> Any | None:
    """The module's `weight` parameter. Reading it by name would run a parametrization again."""
    has_weight = "weight" in module._parameters  # which in TorchScript is no dict
    return module._parameters["weight"] if has_weight and not is_fully_sharded(module) else None


def wrapped_module(module: Any) -> Any | None:
    """The module inside a wrapper that adds nothing to its names."""
    if not module._modules:
        return None
    parallel = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    keys = ["module"] if isinstance(module, parallel) else _WRAPPED
    return next((module._modules[key] for key in keys if key in module._modules), None)


def unwrapped(module: Any) -> Any:
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


def _shard_groups(module: Any) -> list[Any]:
    if not is_fully_sharded(module):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):  # from 2.12
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def unsharded_copies(module: Any) -> list[tuple[Any, Any]]:
    """The whole copies that `fully_shard` swaps in for a pass, each with its parameter."""
    held = (each for group in _shard_groups(module) for each in group.fsdp_params)
    return [(x._unsharded_param, x.sharded_param) for x in held if hasattr(x, "_unsharded_param")]


def is_flattened(parameter: Any) -> bool:
    """Whether `FullyShardedDataParallel` has flattened it. Those shards are plain tensors."""
    marks = vars(parameter)
    return bool(marks.get("_is_flat_param") or marks.get("_fsdp_flattened"))


def withheld(module: Any) -> list[Any]:
    """The parameters whose gradients `fully_shard` keeps to itself, until a pass that syncs."""
    waiting = (g for g in _shard_groups(module) if not (g.reduce_grads and g.all_reduce_grads))
    return [each.sharded_param for group in waiting for each in group.fsdp_params]


def version(tensor: Any) -> int:
    """Rises with every change in place, but for those made through `.data`."""
    return tensor._version


def base_of(view: Any) -> Any | None:
    return view._base


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_recomputing() -> bool:
    """Whether the form of checkpointing that is not reentrant is running its function again."""
    return is_in_backward() and any(
        frame.f_code.co_name == "recompute_fn" and frame.f_globals is vars(checkpoint)
        for frame in live_frames()
    )


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running, as in reentrant checkpointing.

    That turns forward-mode gradients off, which a plain `no_grad` does not.
    """
    return not torch._C._is_fwd_grad_enabled()


def weights_used(recurrent: Any) -> list[Any]:
    """The weights of the latest call. Reading them by name would run a parametrization again."""
    return recurrent._flat_weights


def number_of(node: Any) -> int:
    """A thread numbers autograd's nodes as it makes them."""
    return node._sequence_nr()


next_node_number = torch._C._autograd._get_sequence_nr


def expanded_from(node: Any) -> Any:
    return node._saved_self_sym_sizes


def shape_of_output(node: Any, place: int) -> Any:
    return node._input_metadata[place].shape


def sums_its_batch(loss_node: Any) -> bool:
    return bool(loss_node._saved_reduction == torch.nn._reduction.get_enum("sum"))


def saved_target(node: Any) -> Any:
    return node._saved_target


def sparse_entries(tensor: Any) -> tuple[Any, Any]:
    """Positions and values as they are stored. The public way needs `coalesce`, which waits."""
    return tensor._indices(), tensor._values()


# What follows is for noting how to take a step again.

COMPILER, ENTERING_COMPILED = "torch._dynamo.eval_frame", "_callback_from_stance"
norms_of, copy_each = torch._foreach_norm, torch._foreach_copy_


class OnEachFunction(torch.overrides.TorchFunctionMode):
    """Within it, each call of torch's Python interface goes to `handle(function, args, kwargs)`."""

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        self._handle = handle

    @uncompiled  # as a frame of its own, it would be compiled for one function and used for all
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs or {})
        return self._handle(function, args, kwargs or {})


def enter_function_mode(mode: Any) -> None:
    """Push the mode, unless one of the user's is on, whose exit would pop ours instead.

    The mode of a default device does not do that.
    """
    others = torch.overrides._get_current_function_mode_stack()
    if all(type(each).__name__ == "DeviceContext" for each in others):
        torch.overrides._push_mode(mode)


def leave_function_mode(mode: Any) -> bool:
    """Remove the mode, even from under the user's later ones. Returns whether it was on."""
    if not torch._C._len_torch_function_stack():
        return False
    if mode not in (stack := torch.overrides._get_current_function_mode_stack()):
        return False
    above = stack[stack.index(mode) + 1 :]
    for _ in range(len(above) + 1):
        torch.overrides._pop_mode()
    for other in above:
        torch.overrides._push_mode(other)
    return True


def devices_in_use() -> dict[str, Any]:
    """Each kind of device in use, with its generator's module. To ask an idle one starts it."""
    found: dict[str, Any] = {"cpu": torch}
    for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu)):
        if module.is_initialized():
            found[kind] = module
    return found | {"mps": torch.mps} if _HAS_MPS else found


_HAS_MPS = torch.backends.mps.is_available()


def hooks_around(modules: Iterable[Any]) -> list[dict[int, Any]]:
    """The dicts of forward and backward hooks: these modules' own, and the global ones."""
    kinds = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
    own = [getattr(module, f"_{kind}") for module in modules for kind in kinds]
    shared = [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]
    return [hooks for hooks in own + shared if isinstance(hooks, dict) and hooks]


@contextmanager
def without_hooks_on(weights: Iterable[Any]) -> Iterator[None]:
    found = (
        x for each in weights for x in (each._backward_hooks, each._post_accumulate_grad_hooks)
    )
    with ExitStack() as afterwards:
        for hooks in filter(None, found):
            afterwards.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


# What follows is for taking a step op by op.

FunctionBase: Any = torch.autograd.function._SingleLevelFunction  # `Function.apply` calls its own
map_leaves, leaves_of = _pytree.tree_map, _pytree.tree_leaves
without_dispatch = torch._C._DisableTorchDispatch
running_node = torch._C._current_autograd_node
ENGINE = "_engine_run_backward"  # in `torch.autograd`. Both `backward` and `grad` end there


class OnEachOp(_python_dispatch.TorchDispatchMode):
    """Within it, each aten op is left to `dispatch(op, args, kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._dispatch = dispatch

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):  # such as torch.cond, whose inside stays hidden
            return op(*args, **kwargs or {})
        return self._dispatch(op, args, kwargs or {})


def leave_dispatch_mode(mode: Any) -> None:
    """Exit a dispatch mode, even from under modes that the user has entered since."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    above = stack[stack.index(mode) + 1 :]
    for _ in above:
        _python_dispatch._pop_mode()
    mode.__exit__(None, None, None)
    for other in above:
        _python_dispatch._push_mode(other)


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


@functools.cache
def written_arguments(op: Any) -> list[str]:
    """The arguments that an aten op changes. Batch norm's schema leaves its own out."""
    changed = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return changed or [a.name for a in op._schema.arguments if a.name.startswith("running_")]


def native_apply(function: type) -> Any:
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def version_or_none(tensor: Any) -> int | None:
    """An inference tensor has no version."""
    return None if tensor.is_inference() else int(tensor._version)


def set_version(tensor: Any, version: int) -> None:
    if torch.__version__ < "2.7":
        torch._C._autograd._unsafe_set_version_counter(tensor, version)
    else:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def buffers_of(module: Any) -> dict[str, Any]:
    return module._buffers


def without_onednn(wanted: bool) -> bool:
    """Turn oneDNN off or on, and return whether it was off. Its LSTM has no float64 kernel."""
    was = not torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(not wanted)
    return was
