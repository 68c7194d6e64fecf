"""The role of each type of op."""

import re

from gradsight._core.roles import Role

RULE = re.compile(r"(?:Resource)?(?:Sparse)?Apply(?:Keras)?(\w+?)(?:V2|WithAmsgrad)?")
_ASSIGNMENT = re.compile(
    r"Assign(Add|Sub)?(VariableOp)?|(Resource)?StridedSliceAssign"
    r"|(Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)"
)
_RANDOM = re.compile(r".*(Random|TruncatedNormal|Multinomial|CandidateSampler|StandardNormal).*")

_TYPES: dict[Role, str] = {
    "input": "Placeholder PlaceholderV2 IteratorGetNext IteratorGetNextSync OptionalGetValue "
    "QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2",
    "constant": "Const Variable VariableV2 VarHandleOp",
    "copy": "Identity RefIdentity Snapshot ReadVariableOp Cast Reshape Squeeze ExpandDims "
    "Transpose BroadcastTo EnsureShape CheckNumerics PlaceholderWithDefault Enter RefEnter Exit",
    "move": "StridedSlice Slice Split SplitV Unpack Pack ConcatV2 Pad PadV2 Tile ReverseV2 "
    "ReverseSequence",
    "lookup": "Gather GatherV2 GatherNd ResourceGather ResourceGatherNd",
    "shape": "Shape ShapeN Size Rank VariableShape ZerosLike OnesLike",
    "stop": "StopGradient PreventGradient",
    "step": "Round Rint Floor Ceil Sign FloorDiv ArgMax ArgMin OneHot Bucketize Equal NotEqual "
    "Greater GreaterEqual Less LessEqual",
    "select": "Select SelectV2",
    "add": "Add AddV2 AddN BiasAdd",
    "subtract": "Sub",
    "multiply": "Mul MulNoNan",
    "divide": "RealDiv Div DivNoNan",
    "negate": "Neg",
    "square": "Square L2Loss",
    "squared_difference": "SquaredDifference",
    "root": "Sqrt Rsqrt",
    "exp": "Exp",
    "log": "Log",
    "log1p": "Log1p",
    "clip": "Maximum Minimum ClipByValue",
    "sum": "Sum",
    "mean": "Mean",
    "product": "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    "convolution": "Conv Conv2D Conv3D DepthwiseConv2dNative",
    "relu": "Relu Relu6",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softplus": "Softplus",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
    "softmax_loss": "SoftmaxCrossEntropyWithLogits",
    "sparse_softmax_loss": "SparseSoftmaxCrossEntropyWithLogits",
    "batch_norm": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    "call": "While StatelessWhile If StatelessIf Case StatelessCase PartitionedCall "
    "StatefulPartitionedCall",
}
_ROLES = {op_type: role for role, types in _TYPES.items() for op_type in types.split()}


def role_of(op_type: str) -> Role:
    """Weights and custom gradients cannot be told by type, so the adapters mark those."""
    if op_type in _ROLES:
        return _ROLES[op_type]
    if is_write(op_type):
        return "write"
    return "random" if _RANDOM.fullmatch(op_type) else "other"


def is_write(op_type: str) -> bool:
    return bool(RULE.fullmatch(op_type) or _ASSIGNMENT.fullmatch(op_type))
