#pragma once

#include <string>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };

struct TFLMRegistration {};

namespace tflite {

#define INT8(name) \
  inline TFLMRegistration Register_##name##_INT8() { return {}; }
INT8(ADD) INT8(AVERAGE_POOL_2D) INT8(CONV_2D) INT8(DEPTHWISE_CONV_2D) INT8(FULLY_CONNECTED)
INT8(MAX_POOL_2D) INT8(MUL) INT8(SOFTMAX) INT8(TRANSPOSE_CONV)
#undef INT8

struct MicroOpResolver {
  std::string kernels;
};

template <unsigned int capacity>
class MicroMutableOpResolver : public MicroOpResolver {
 public:
  TfLiteStatus AddCustom(const char *name, const TFLMRegistration *) {
    if (count_++ == capacity) return kTfLiteError;
    kernels.append(name).append(" ");
    return kTfLiteOk;
  }
  TfLiteStatus AddEthosU() { return AddCustom("ethos-u", nullptr); }

#define KERNEL(method, name) \
  TfLiteStatus Add##method(const TFLMRegistration & = {}) { return AddCustom(#name, nullptr); }
  KERNEL(Abs, ABS) KERNEL(Add, ADD) KERNEL(ArgMax, ARG_MAX) KERNEL(AveragePool2D, AVERAGE_POOL_2D)
  KERNEL(BatchMatMul, BATCH_MATMUL) KERNEL(Concatenation, CONCATENATION) KERNEL(Conv2D, CONV_2D)
  KERNEL(DepthwiseConv2D, DEPTHWISE_CONV_2D) KERNEL(Dequantize, DEQUANTIZE) KERNEL(Exp, EXP)
  KERNEL(FullyConnected, FULLY_CONNECTED) KERNEL(Gather, GATHER) KERNEL(HardSwish, HARD_SWISH)
  KERNEL(LeakyRelu, LEAKY_RELU) KERNEL(Log, LOG) KERNEL(Logistic, LOGISTIC) KERNEL(Maximum, MAXIMUM)
  KERNEL(MaxPool2D, MAX_POOL_2D) KERNEL(Mean, MEAN) KERNEL(Minimum, MINIMUM) KERNEL(MirrorPad, MIRROR_PAD)
  KERNEL(Mul, MUL) KERNEL(Pad, PAD) KERNEL(PadV2, PADV2) KERNEL(Prelu, PRELU) KERNEL(Quantize, QUANTIZE)
  KERNEL(ReduceMax, REDUCE_MAX) KERNEL(ReduceMin, REDUCE_MIN) KERNEL(Relu, RELU) KERNEL(Relu6, RELU6)
  KERNEL(Reshape, RESHAPE) KERNEL(ResizeBilinear, RESIZE_BILINEAR)
  KERNEL(ResizeNearestNeighbor, RESIZE_NEAREST_NEIGHBOR) KERNEL(Rsqrt, RSQRT) KERNEL(Slice, SLICE)
  KERNEL(Softmax, SOFTMAX) KERNEL(SquaredDifference, SQUARED_DIFFERENCE) KERNEL(StridedSlice, STRIDED_SLICE)
  KERNEL(Sub, SUB) KERNEL(Sum, SUM) KERNEL(Tanh, TANH) KERNEL(Transpose, TRANSPOSE)
  KERNEL(TransposeConv, TRANSPOSE_CONV) KERNEL(Cast, CAST) KERNEL(Cos, COS) KERNEL(CumSum, CUMSUM) KERNEL(Div, DIV)
  KERNEL(Equal, EQUAL) KERNEL(Floor, FLOOR) KERNEL(Less, LESS) KERNEL(LessEqual, LESS_EQUAL)
  KERNEL(LogicalAnd, LOGICAL_AND) KERNEL(LogicalNot, LOGICAL_NOT) KERNEL(LogicalOr, LOGICAL_OR)
  KERNEL(NotEqual, NOT_EQUAL) KERNEL(Round, ROUND) KERNEL(SelectV2, SELECT_V2) KERNEL(Sin, SIN) KERNEL(Sqrt, SQRT)
  KERNEL(AddN, ADD_N) KERNEL(ArgMin, ARG_MIN) KERNEL(AssignVariable, ASSIGN_VARIABLE)
  KERNEL(BatchToSpaceNd, BATCH_TO_SPACE_ND) KERNEL(BroadcastArgs, BROADCAST_ARGS) KERNEL(BroadcastTo, BROADCAST_TO)
  KERNEL(CallOnce, CALL_ONCE) KERNEL(Ceil, CEIL) KERNEL(DepthToSpace, DEPTH_TO_SPACE)
  KERNEL(DynamicUpdateSlice, DYNAMIC_UPDATE_SLICE) KERNEL(EmbeddingLookup, EMBEDDING_LOOKUP) KERNEL(Elu, ELU)
  KERNEL(ExpandDims, EXPAND_DIMS) KERNEL(Fill, FILL) KERNEL(FloorDiv, FLOOR_DIV) KERNEL(FloorMod, FLOOR_MOD)
  KERNEL(GatherNd, GATHER_ND) KERNEL(Greater, GREATER) KERNEL(GreaterEqual, GREATER_EQUAL) KERNEL(If, IF)
  KERNEL(L2Normalization, L2_NORMALIZATION) KERNEL(L2Pool2D, L2_POOL_2D) KERNEL(LogSoftmax, LOG_SOFTMAX)
  KERNEL(Neg, NEG) KERNEL(Pack, PACK) KERNEL(ReadVariable, READ_VARIABLE) KERNEL(ReduceAll, REDUCE_ALL)
  KERNEL(ReverseV2, REVERSE_V2) KERNEL(Shape, SHAPE) KERNEL(SpaceToBatchNd, SPACE_TO_BATCH_ND)
  KERNEL(SpaceToDepth, SPACE_TO_DEPTH) KERNEL(Split, SPLIT) KERNEL(SplitV, SPLIT_V) KERNEL(Squeeze, SQUEEZE)
  KERNEL(Square, SQUARE) KERNEL(Svdf, SVDF) KERNEL(Unpack, UNPACK)
  KERNEL(UnidirectionalSequenceLSTM, UNIDIRECTIONAL_SEQUENCE_LSTM) KERNEL(VarHandle, VAR_HANDLE) KERNEL(While, WHILE)
  KERNEL(ZerosLike, ZEROS_LIKE) KERNEL(DetectionPostprocess, TFLite_Detection_PostProcess)
#undef KERNEL

 private:
  unsigned int count_ = 0;
};

}  // namespace tflite
